"""The names under which training jobs evaluate a model and save it."""

import re

from stepscope.knowledge import python_frames
from stepscope.model.kinds import Role

_STATE = r"(checkpoints?|ckpts?|snapshot|models?|weights|pretrained|state(_dict)?|adapters?)"
_QUALIFIER = r"((best|last|latest|final|full|sharded|distributed|dist|hf|fsdp|zero|ema|lora|train(ing)?|model)_){0,2}"
# These say what they do wherever they are defined.
_SAVES = rf"_*((maybe|do|async|run)_)?(save|write|dump|store)_{_QUALIFIER}(checkpoints?|ckpts?)(_and_time|_async)?"
_EVALUATES = r"_*(evaluation_loop|validation_step|evaluate_and_print_results|do_(eval|validation))"
# Libraries use these words for other things, so they only count in the user's own code and labels.
_USERS_SAVES = (
    rf"_*((maybe|do|async)_)?save_{_QUALIFIER}{_STATE}(_to_\w+)?|(checkpoint|ckpt)_(save|saving|write)|save_on_master"
)
_USERS_EVALUATES = (
    r"_*((run|do|maybe)_)?(eval|evaluate|evaluation|validate|validation|val|valid|test)"
    r"(_(model|loop|step|(one_)?epoch|batch|loss|fn))?|estimate_loss"
)
_LIBRARY_SAVES = (
    r"torch/serialization\.py:save|torch/jit/_serialization\.py:save"
    r"|torch/distributed/checkpoint/state_dict_saver\.py:(save|async_save|save_state_dict)"
    r"|safetensors/\w+\.py:(save|save_file|save_model)|(transformers|diffusers|peft)/[\w/]+\.py:save_pretrained"
    r"|transformers/trainer\.py:save_model|accelerate/accelerator\.py:(save|save_state|save_model)"
    r"|deepspeed/runtime/engine\.py:save_16bit_model|dist_checkpointing/serialization\.py:save"
    r"|fabric/fabric\.py:save|torchtitan/[\w/]*checkpoint\.py:(dcp_save|_save_last_step)|paddle/framework/io\.py:save"
)
_LIBRARY_EVALUATES = (
    r"transformers/trainer(_seq2seq)?\.py:(_evaluate|evaluate|predict)|loops/(dataloader/)?evaluation_loop\.py:run"
    r"|megatron/(training/)?training\.py:evaluate|deepspeed/runtime/pipe/engine\.py:eval_batch"
    r"|torchtitan/[\w/]*validate\.py:validate|mmengine/runner/loops\.py:_?run_val|composer/trainer/trainer\.py:_eval_loop"
)
_MAY_MATCH = re.compile(r"save|write|dump|store|val|test|loss|predict|run$")
_LIGHTNING_LABEL = r"\[pl\]\[profile\](\[\w+\][\w.]*\.)?"


def role_of_function(frame_name: str) -> Role:
    """CHECKPOINT, EVALUATION or NONE for a Python frame."""
    if not _MAY_MATCH.search(frame_name[-200:].rpartition(" ")[2]) or not (frame := python_frames.parse(frame_name)):
        return Role.NONE
    place = f"/{frame.file[-200:]}:{frame.function}"
    is_users = not python_frames.is_installed(frame.file) and not python_frames.is_in_library_package(frame.file)
    for role, anywhere, users, library in (
        (Role.CHECKPOINT, _SAVES, _USERS_SAVES, _LIBRARY_SAVES),
        (Role.EVALUATION, _EVALUATES, _USERS_EVALUATES, _LIBRARY_EVALUATES),
    ):
        if re.fullmatch(f"{anywhere}|{users}" if is_users else anywhere, frame.function):
            return role
        if re.search(rf"[/_]({library})$", place):
            return role
    return Role.NONE


def role_of_label(name: str) -> Role:
    """CHECKPOINT, EVALUATION or NONE for an annotation, such as "## Save checkpoint 12 ##"."""
    if lightning := re.match(_LIGHTNING_LABEL, name[:300]):
        name = name[lightning.end() :]
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name[:100])
    words = "_".join(re.findall(r"[a-z]+", spaced.lower()))
    if re.fullmatch(rf"{_SAVES}|{_USERS_SAVES}|(checkpoint|ckpt)(ing)?|(torch_|dcp_)?save|saving(_{_STATE})?", words):
        return Role.CHECKPOINT
    is_evaluation = re.fullmatch(rf"{_EVALUATES}|{_USERS_EVALUATES}|evaluating|validating|val_next", words)
    return Role.EVALUATION if is_evaluation else Role.NONE
