"""The time in which a pipeline fills and drains. It is found in the whole job, so nothing is proposed for one trace."""

from collections.abc import Sequence

from stepscope.derive.stages import stages_of
from stepscope.findings import preconditions
from stepscope.findings.thresholds import LEAST_SAVING
from stepscope.model.finding import Finding, FindingRule
from stepscope.model.message import say, sentences
from stepscope.model.subject import Subject
from stepscope.model.units import duration, percent
from stepscope.replay.pipelines import Pipeline, pipelines_of
from stepscope.replay.stage_times import StageTimes

Weighed = list[tuple[float, Finding]]

_MORE = 4  # times the microbatches, for the saving
# These widen the bubble, and are fixed first.
_CAUSES = ("straggler", "stage-imbalance", "sequence-imbalance", "expert-imbalance")


def _why_no_stages(subject: Subject) -> str | None:
    if len(stages_of(subject.trace)):
        return None
    return say("No pipeline stage was recorded in these steps.")


RULE = FindingRule(
    code="pipeline-bubble",
    title=say("The pipeline's stages idle while it fills and drains"),
    advice=say(
        "Use more microbatches: smaller ones or, if they cannot shrink, a larger batch. Or give each rank several "
        "chunks (interleaved 1F1B), use a zero-bubble schedule, or use fewer stages."
    ),
    propose=lambda case: None,
    preconditions=(preconditions.why_no_collectives, _why_no_stages),
)


def with_bubble(weighed: Weighed, ranks: Sequence[StageTimes | None], *, is_trusted: bool) -> Weighed:
    """Adds the finding, after any of its causes. It takes the place of waits for unseen ranks that it explains."""
    pipeline = next((each for each in pipelines_of(ranks) if each.schedule), None)
    if not pipeline or not (found := _weighed(pipeline, is_trusted)):
        return weighed
    at_stake, finding = found
    kept = [(weight, each) for weight, each in weighed if each.code != "exposed-communication" or each.saving_ns]
    return [*kept, (min([at_stake, *(weight - 1 for weight, each in kept if each.code in _CAUSES)]), finding)]


def _weighed(pipeline: Pipeline, is_trusted: bool) -> tuple[float, Finding] | None:
    schedule, first = pipeline.schedule, next(iter(pipeline.busiest.values()))
    assert schedule
    more = schedule.with_at_least(_MORE * schedule.microbatches)
    least = LEAST_SAVING * float(first.step.mean())
    if schedule.bubble_share * pipeline.span <= least:
        return None
    change = pipeline.forecast(more.microbatches, keeps_batch=True)
    # Where passes are bound by their launches, smaller microbatches gain nothing, but a larger batch still would.
    ideal = pipeline.ideal_saving(more.microbatches)
    if ideal <= least:
        return None
    evidence = say(
        "With {microbatches} microbatches and {stages} stages on {ranks} ranks ({kind}), a rank idles for {measured} "
        "of the {span} that the schedule takes. Equal stages would idle for {formula}, and for {then} with {more} "
        "microbatches.",
        microbatches=schedule.microbatches,
        stages=schedule.size * schedule.chunks,
        ranks=schedule.size,
        kind=schedule.kind,
        measured=percent(pipeline.mean_bubble_share),
        span=duration(pipeline.span),
        formula=percent(schedule.bubble_share),
        then=percent(more.bubble_share),
        more=more.microbatches,
    )
    doubt = pipeline.doubt or (None if is_trusted else say("the replay is not trusted"))
    is_known = not doubt and change.value < 0
    saving, high, low = (max(round(-each), 0) if is_known else None for each in change)
    if is_known:
        evidence = sentences(evidence, say("The saving is for that many, of the same global batch."))
    elif doubt:
        evidence = sentences(evidence, say("No saving is given, since {why}.", why=doubt))
    else:
        evidence = sentences(evidence, say("Smaller microbatches would cost more in launches than they save."))
    who = first.identity
    return -change.value if is_known else ideal, Finding(
        *(RULE.code, RULE.title, evidence, RULE.advice, saving, None, None),
        *(who.trace_id, [first.sample.first_event], who.run, who.span, low, high),
    )
