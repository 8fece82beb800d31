"""What the name of a runtime call, an annotation or a Python frame says about the host's work in it."""

import re

_LOAD = r"(cuda|cu|hip|musa|ze|ur)(ModuleLoad|LibraryLoad|ModuleCreate|ProgramBuild|LinkComplete)\w*"
_STARTUP = (
    rf"{_LOAD}|(cuda|cu|hip|musa)(Init|SetDevice|GetDevice|DeviceGet|DevicePrimaryCtxRetain|CtxCreate|StreamCreate"
    r"|FuncGetAttribute|FuncSetAttribute|ModuleGetFunction|GetSymbolAddress|GetDriverEntryPoint|StreamIsCapturing"
    r"|GraphInstantiate|Occupancy)\w*"
    r"|<frozen importlib\._bootstrap>\(\d+\): _find_and_load|torch/cuda/__init__\.py\(\d+\): _lazy_init"
    r"|.*triton/(compiler/compiler\.py\(\d+\): compile|runtime/autotuner\.py\(\d+\): _bench)"
)
_REQUEST_WAITS = (
    r"selectors\.py\(\d+\): select|<built-in method (poll|select|accept|_accept) of (select\.|_socket\.|socket ).*"
    r"|.*zmq/.*\(\d+\): (poll|recv\w*)|.*uvloop.*\(\d+\): run"
    r"|.*vllm/.*\(\d+\): (_process_input_queue|dequeue|acquire_read)"
    r"|.*sglang/.*\(\d+\): (recv_requests|maybe_sleep_on_idle|self_check_during_idle|check_memory)"
)
# Bare "log" before most words is a logarithm.
_LOGGED = r"metric|image|stat|scalar|weight|grad|dict|step|result|hist|artifact|table|text|video|sample|train|save|to_"
_WEB_SERVER = (
    r"(asyncio|anyio|uvloop|uvicorn|h11|starlette|werkzeug|gunicorn)/|fastapi/(?!encoders)|flask/app|http/server\.py"
    r"|socketserver\.py"
)
_LOGGING = rf": _*log$|(?<![a-z])(log_({_LOGGED})|(logs|logger|logging|wandb|tensorboardx?|mlflow|tqdm|print)(?![a-z]))"


def is_startup(name: str) -> bool:
    """Whether the call is slow only while a process starts: it makes a context, or imports, loads or tunes code."""
    return bool(re.fullmatch(_STARTUP, name[:300]))


def loads_kernels(call: str) -> bool:
    return bool(re.fullmatch(_LOAD, call[:100]))


def is_free(allocator_call: str) -> bool:
    return bool(re.search("Free|Unmap|Release", allocator_call))


def allocates_host_memory(allocator_call: str) -> bool:
    return "Host" in allocator_call


def empties_the_cache(frame: str) -> bool:
    return bool(re.search(r"empty_?[cC]ache", frame[-200:]))


def waits_for_requests(frame: str) -> bool:
    """Whether a server is idle in this frame. In a training job, the same frames wait for data."""
    return bool(re.fullmatch(_REQUEST_WAITS, frame[:300]))


def is_web_server(frame: str) -> bool:
    """Whether the frame only carries requests to and from their handlers."""
    return bool(re.match(_WEB_SERVER, frame[:300]))


def is_thread_support(frame: str) -> bool:
    return bool(re.match(r"(threading|queue|selectors|contextlib|socket|concurrent/futures/\w+)\.py\(", frame[:300]))


def is_logging(name: str) -> bool:
    return bool(re.search(_LOGGING, name[-200:].lower()))
