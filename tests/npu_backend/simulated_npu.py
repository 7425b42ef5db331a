"""A device called `npu`, whose tensors keep real numbers on the CPU.

It refuses stray CPU tensors, float64 and the ops of the deny-list. It has fused ops, and it captures graphs.
Importing this registers the device for good, so it runs as a process of its own:

    python simulated_npu.py TRACE_FILE CHIP COMMAND...

Each COMMAND is a JSON list of `jaxrl`'s arguments. TRACE_FILE receives their exit statuses, each op that ran on the
device, the `torch.npu` names that the project used, and for each command what the host did for each token.
"""

import contextlib
import json
import sys
import tempfile
import types
from collections import Counter
from pathlib import Path

import torch
from torch.utils._python_dispatch import TorchDispatchMode, return_and_correct_aliasing
from torch.utils._pytree import tree_map
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

from tests.npu_backend import deny_list, fused_ops, simulated_graphs

aten = torch.ops.aten
CHIP = sys.argv[2] if len(sys.argv) > 2 else "Ascend910B3"
COMPOSITES = ("CompositeImplicitAutograd", "CompositeExplicitAutograd", "CompositeExplicitAutogradNonFunctional")
ops = set()  # that ran on the device
calls = {}  # each op's name -> the ops that torch's own device-neutral kernel for it calls, or None if it has none
names = set()
tokens = [Counter()]  # what the host did after each log-softmax: ops, syncs, uploads, captures and replays


class Api(types.ModuleType):
    """Notes what the project asks of `torch.npu`."""

    def __getattribute__(self, name):
        if sys._getframe(1).f_globals["__name__"].startswith(("jaxrl", "npu_backend")):
            names.add(name)
        return super().__getattribute__(name)


def count(event):
    """Notes what the host did, or an op that the device ran. Decoding has one log-softmax for each token."""
    if event is aten._log_softmax.default:
        tokens.append(Counter())
    elif isinstance(event, str):
        tokens[-1][event] += 1


api = Api("torch.npu")
vars(api).update(
    is_available=lambda: True,
    is_initialized=lambda: True,
    device_count=lambda: 1,
    current_device=lambda: 0,
    set_device=lambda device: None,
    get_device_name=lambda device: CHIP,
    get_device_properties=lambda device: types.SimpleNamespace(total_memory=2**35),
    is_bf16_supported=lambda: CHIP != "Ascend910B",
    set_compile_mode=lambda jit_compile: None,
    NPUGraph=lambda: simulated_graphs.Graph(count),
    graph=simulated_graphs.capture,
    stream=simulated_graphs.stream,
    current_stream=lambda: simulated_graphs.streams[-1],
    config=types.SimpleNamespace(),
    utils=types.SimpleNamespace(get_cann_version=lambda: "simulated"),
    # torch itself needs these.
    _is_in_bad_fork=lambda: False,
    manual_seed_all=lambda seed: None,
    synchronize=lambda device=None: None,
    get_amp_supported_dtype=lambda: [torch.bfloat16],
    device=lambda device: contextlib.nullcontext(),
)
_setup_privateuseone_for_python_backend("npu", backend_module=api)


class OnNpu(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls, host):
        layout = {"strides": host.stride(), "storage_offset": host.storage_offset(), "dtype": host.dtype}
        tensor = torch.Tensor._make_wrapper_subclass(cls, host.shape, device=torch.device("npu", 0), **layout)
        tensor.host = host
        return tensor

    def __repr__(self):
        return f"OnNpu({self.host!r})"

    def untyped_storage(self):
        """The memory that holds its numbers, so that offloading really frees it."""
        return self.host.untyped_storage()

    def __tensor_flatten__(self):
        return ["host"], None

    @staticmethod
    def __tensor_unflatten__(inner, *_):
        return OnNpu(inner["host"])

    @classmethod
    def __torch_dispatch__(cls, op, _, args=(), kwargs=None):
        return run(op, *args, **kwargs or {})


class Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.called = set()

    def __torch_dispatch__(self, op, _, args=(), kwargs=None):
        self.called.add(note(op, args, kwargs or {}))
        return op(*rewrapped(op, args), **kwargs or {})


def rewrapped(op, args):
    """A number that stands for a tensor arrives in Python as a number."""
    kinds = [str(argument.type) for argument in op._schema.arguments]
    return [torch.as_tensor(x) if kind == "Tensor" else x for x, kind in zip(args, kinds, strict=False)]


def note(op, args, kwargs):
    """Follows a composite op down, on copies of its inputs: it is native only if all that it calls is."""
    name = op.name().removeprefix("aten::")
    if name not in calls:
        calls[name] = None
        if key := next((key for key in COMPOSITES if op.has_kernel_for_dispatch_key(key)), None):
            args, kwargs = tree_map(lambda x: x.clone() if torch.is_tensor(x) else x, (rewrapped(op, args), kwargs))
            with Recorder() as recorder:
                op._op_dk(getattr(torch._C.DispatchKey, key), *args, **kwargs)
            calls[name] = sorted(recorder.called - {name})
    return name


def on_host(x):
    return x.host if isinstance(x, OnNpu) else x


def each_tensor(change, x):
    """`tree_map` for an op's arguments or results, which would take most of the simulation's time."""
    if isinstance(x, tuple | list):
        return type(x)([each_tensor(change, item) for item in x])
    return change(x) if torch.is_tensor(x) else x


def waits(op, args):
    """Whether the host needs a value from the device, if only for a result's shape."""
    if op is aten.copy_.default:
        return not isinstance(args[0], OnNpu)
    if op.overloadpacket in (aten.index, aten.index_put_, aten.index_put):
        return any(x is not None and x.dtype == torch.bool for x in args[1])
    return bool({torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(op.tags))


def run(op, *args, **kwargs):
    inputs = []
    host_args = each_tensor(lambda x: inputs.append(x) or on_host(x), args)
    host_kwargs = {name: each_tensor(lambda x: inputs.append(x) or on_host(x), x) for name, x in kwargs.items()}
    host_kwargs |= {"device": torch.device("cpu")} if kwargs.get("device") else {}
    if op is not aten.copy_.default and any(x.dim() and not isinstance(x, OnNpu) for x in inputs):
        raise RuntimeError(f"{op} mixes a CPU tensor with an NPU's")
    leaves_device = torch.device(kwargs.get("device") or "npu").type != "npu"
    ops.add(note(op, host_args, host_kwargs))
    deny_list.check(op, host_args, host_kwargs)
    if leaves_device or waits(op, args):
        event = "syncs"
    else:
        event = "uploads" if op is aten.copy_.default and not isinstance(args[1], OnNpu) else "ops"
    count(event)
    if graph := simulated_graphs.capturing:
        if event != "ops" or not all(isinstance(x, OnNpu) for x in inputs):
            graph.refuse(f"{op} involves the host")
        result = graph.record(op, host_args, host_kwargs)
    else:
        count(op)
        result = op(*host_args, **host_kwargs)
    if leaves_device:
        return result

    originals = {id(on_host(x)): x for x in inputs} if op._schema.is_mutable else {}

    def on_device(x):
        if x.dtype == torch.float64:
            raise RuntimeError(f"{op} makes a float64 on the NPU")
        return originals[id(x)] if id(x) in originals else OnNpu(x)

    result = each_tensor(on_device, result)
    is_view = op.is_view or torch.Tag.inplace_view in op.tags
    return return_and_correct_aliasing(op, args, kwargs, result) if is_view else result


def fusable_attention(query, key, value, attn_mask=None, is_causal=False, **others):
    """torch-npu has a kernel of its own for this, which falls back to slow maths unless these hold."""
    q, k, v = query, key, value
    assert q.dim() == k.dim() == v.dim() == 4 and q.shape[-1] % 4 == 0
    if attn_mask is not None and q.device.type == "npu":
        assert attn_mask.dtype == torch.bool and not is_causal and attn_mask.shape[-2:] == (q.shape[2], k.shape[2])
    return plain_attention(q, k, v, attn_mask, is_causal=is_causal, **others)


plain_attention = torch.nn.functional.scaled_dot_product_attention
torch.nn.functional.scaled_dot_product_attention = fusable_attention
kernels = torch.library.Library("aten", "IMPL")
ranges = aten.arange.default, aten.arange.start, aten.arange.start_step  # torch's own would resize an empty tensor
for factory in (aten.empty.memory_format, aten.empty_strided.default, *ranges):
    kernels.impl(factory, lambda *args, factory=factory, **kwargs: run(factory, *args, **kwargs), "PrivateUse1")
kernels.impl("_copy_from", lambda source, target, *_: run(aten.copy_.default, target, source), "PrivateUse1")
kernels.impl("_local_scalar_dense", lambda x: run(aten._local_scalar_dense.default, x), "PrivateUse1")
fused_ops.register()


def replayed(step):
    with api.stream(api.current_stream()), api.graph(graph := api.NPUGraph()):
        step()
    del step
    graph.replay()


MISTAKES = {
    "a CPU operand": lambda x: x * torch.ones(2),
    "a CPU index": lambda x: x.index_select(0, torch.zeros(1, dtype=torch.long)),
    "float64": lambda x: x.double(),
    "NumPy on the device": lambda x: x.numpy(),
    "a write along a later axis": lambda x: x[None].index_copy_(1, x.long()[:1], x[None, :1]),
    "a shift of bytes": lambda x: x.byte() >> 4,
    "a mask of bytes": lambda x: x.byte() & 15,
    "a sync in a capture": lambda x: replayed(lambda: bool(x.sum())),
    "a copy to the host in a capture": lambda x: replayed(x.cpu),
    "a host tensor in a capture": lambda x: replayed(lambda: x * torch.tensor([2.0]).to("npu")),
    "a replay that reads freed memory": lambda x: replayed((x + 1).exp),
}


def doctor(names):
    """Runs those checks here. `jaxrl doctor` itself would start a process that has no such device."""
    from jaxrl.cli.doctor.checks import Request, write_models
    from jaxrl.cli.doctor.self_test import self_test, tasks_of
    from jaxrl.config import ClusterConfig

    events = []
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        write_models(Path(folder))
        self_test(Request("torch", "auto", ClusterConfig()), tasks_of(names), events.append)
    print("\n".join(f"  {event.kind}  {' | '.join(event.lines)}" for event in events))
    return sum(event.kind == "FAIL" for event in events)


if __name__ == "__main__":
    from jaxrl.cli import main

    commands = [json.loads(command) for command in sys.argv[3:]]
    statuses, by_command = [], []
    for command in commands:
        statuses.append(doctor(command[1:]) if command[0] == "doctor" else main(command))
        by_command.append(tokens[1:])
        tokens[:] = [Counter()]
    trace = {"statuses": statuses, "ops": sorted(ops), "names": sorted(names), "imports_jax": "jax" in sys.modules}

    torch.ones(2, device="npu").logcumsumexp(0)  # known to fall back, through the op that it calls
    trace |= {"calls": calls, "tokens": by_command, "stream": api.current_stream(), "missed": []}
    for mistake, make in MISTAKES.items():
        with contextlib.suppress(RuntimeError, TypeError):
            make(torch.ones(2, device="npu"))
            trace["missed"].append(mistake)
    Path(sys.argv[1]).write_text(json.dumps(trace))
