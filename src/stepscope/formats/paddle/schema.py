"""Paddle's protobuf messages, declared so that the library decodes them straight into columns.

A protobuf parser merges repeats of a singular message, and appends repeats of a repeated scalar. So each node here is
singular and each leaf repeated, the reverse of how Paddle declares them, and a whole file parses into one list per
field with no object per event. Enums are plain integers and nothing is required, since Paddle 3 writes event types that
its own schema lacks.
"""

from functools import cache
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

# Fields in order of their numbers, from 1, as name:type. `*` keeps a message repeated.
_MESSAGES = {
    "File": "version:bytes span:uint64 threads:Thread extra:*Pair devices:*Device",
    "Pair": "key:bytes value:bytes",
    "Thread": "thread:int64 nodes:Node",
    "Node": "id:int64 parent:int64 event:Host calls:CallNode memory:MemoryNode supplements:SupplementNode",
    "Host": "name:bytes type:int64 start:int64 end:int64 process:int64 thread:int64",
    "CallNode": "event:Call work:WorkNode",
    "Call": "name:bytes start:int64 end:int64 process:int64 thread:int64 correlation:int64 callback:int64",
    "WorkNode": "event:Work",
    "Work": "name:bytes type:int64 start:int64 end:int64 device:int64 context:int64 stream:int64 correlation:int64 "
    "kernel:Kernel copy:Copy memset:Memset",
    "Kernel": "block_x:int64 block_y:int64 block_z:int64 grid_x:int64 grid_y:int64 grid_z:int64 dynamic_shared:int64 "
    "static_shared:int64 registers:int64 local_per_thread:int64 local_total:int64 queued:int64 submitted:int64 "
    "completed:int64 blocks_per_sm:float warps_per_sm:float occupancy:float",
    "Copy": "size:int64 kind:bytes source:bytes destination:bytes",
    "Memset": "size:int64 kind:bytes value:int64",
    "MemoryNode": "event:Memory",
    "Memory": "time:int64 type:int64 address:int64 process:int64 thread:int64 size:int64 place:bytes allocated:int64 "
    "reserved:int64 peak_allocated:int64 peak_reserved:int64",
    "SupplementNode": "event:Supplement",
    # Shapes and types stay encoded, so that each distinct one is decoded once.
    "Supplement": "time:int64 op_type:bytes process:int64 thread:int64 shapes:bytes dtypes:bytes stack:bytes "
    "op_id:int64",
    "Shapes": "keys:bytes lists:*ShapeList",
    "ShapeList": "shapes:*Shape",
    "Shape": "sizes:int64",
    "Dtypes": "keys:bytes lists:*DtypeList",
    "DtypeList": "dtypes:bytes",
    # Named as in the JSON.
    "Device": "id:int64 name:bytes totalGlobalMem:int64 computeMajor:int64 computeMinor:int64 maxThreadsPerBlock:int64 "
    "maxThreadsPerMultiprocessor:int64 regsPerBlock:int64 regsPerMultiprocessor:int64 warpSize:int64 "
    "sharedMemPerBlock:int64 sharedMemPerMultiprocessor:int64 smCount:int64 sharedMemPerBlockOptin:int64",
}


@cache
def _pool() -> Any:
    field_type = descriptor_pb2.FieldDescriptorProto
    file = descriptor_pb2.FileDescriptorProto(name="stepscope_paddle.proto", syntax="proto2")
    for name, fields in _MESSAGES.items():
        message = file.message_type.add(name=name)
        for number, (field, kind) in enumerate((each.split(":") for each in fields.split()), 1):
            label = field_type.LABEL_OPTIONAL if kind in _MESSAGES else field_type.LABEL_REPEATED
            added = message.field.add(name=field, number=number, label=label)
            if kind.lstrip("*") in _MESSAGES:
                added.type, added.type_name = field_type.TYPE_MESSAGE, "." + kind.lstrip("*")
            else:
                added.type = getattr(field_type, f"TYPE_{kind.upper()}")
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return pool


def message(name: str) -> Any:
    return message_factory.GetMessageClass(_pool().FindMessageTypeByName(name))()
