"""Collectors of what a plain trace lacks, one module for each part of a framework. None imports that framework."""

from stepscope.capture.collectors import Collector
from stepscope.capture.hooks.dynamo import Compilations
from stepscope.capture.hooks.generate import GenerateMarks
from stepscope.capture.hooks.loaders import LoaderHooks
from stepscope.capture.hooks.loops import TrainingLoop
from stepscope.capture.hooks.pipelines import PipelineHooks
from stepscope.capture.hooks.process_groups import ProcessGroupHooks


def new_hooks() -> list[Collector]:
    return [TrainingLoop(), LoaderHooks(), ProcessGroupHooks(), PipelineHooks(), Compilations(), GenerateMarks()]
