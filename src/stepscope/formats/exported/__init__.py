"""The Chrome JSON that `export` writes. Each trace in it keeps the producer that recorded it."""

from stepscope.model.format import Format

FORMAT = Format("stepscope", json_readers=(f"{__name__}.reader",))
