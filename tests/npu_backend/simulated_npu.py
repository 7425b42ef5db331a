"""A device called `npu`, whose tensors keep real numbers on the CPU.

It refuses stray CPU tensors, float64, and the in-place writes that Ascend makes through a copy.
Importing this registers the device for good, so it runs as a process of its own:

    python simulated_npu.py TRACE_FILE CHIP COMMAND...

Each COMMAND is a JSON list of `jaxrl`'s arguments. TRACE_FILE receives their exit statuses, each op that ran on the
device, and the `torch.npu` names that the project used.
"""

import contextlib
import json
import sys
import types
from pathlib import Path

import torch
from torch.utils._python_dispatch import TorchDispatchMode, return_and_correct_aliasing
from torch.utils._pytree import tree_leaves, tree_map
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

aten = torch.ops.aten
CHIP = sys.argv[2] if len(sys.argv) > 2 else "Ascend910B3"
COMPOSITES = ("CompositeImplicitAutograd", "CompositeExplicitAutograd", "CompositeExplicitAutogradNonFunctional")
ops = set()  # that ran on the device
calls = {}  # each op's name -> the ops that torch's own device-neutral kernel for it calls, or None if it has none
names = set()


class Api(types.ModuleType):
    """Notes what the project asks of `torch.npu`."""

    def __getattribute__(self, name):
        if sys._getframe(1).f_globals["__name__"].startswith(("jaxrl", "npu_backend")):
            names.add(name)
        return super().__getattribute__(name)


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


def run(op, *args, **kwargs):
    inputs = [x for x in tree_leaves((args, kwargs)) if torch.is_tensor(x)]
    if op is not aten.copy_.default and any(x.dim() and not isinstance(x, OnNpu) for x in inputs):
        raise RuntimeError(f"{op} mixes a CPU tensor with an NPU's")
    if op in (aten.index_copy_.default, aten.index_copy.default) and args[1] != 0:
        raise RuntimeError(f"{op} along a later axis would copy the whole tensor twice on an NPU")
    leaves_device = torch.device(kwargs.get("device") or "npu").type != "npu"
    host_args, host_kwargs = tree_map(
        on_host, (args, kwargs | ({"device": torch.device("cpu")} if kwargs.get("device") else {}))
    )
    ops.add(note(op, host_args, host_kwargs))
    result = op(*host_args, **host_kwargs)
    if leaves_device:
        return result

    originals = {id(on_host(x)): x for x in inputs} if op._schema.is_mutable else {}

    def on_device(x):
        if torch.is_tensor(x) and x.dtype == torch.float64:
            raise RuntimeError(f"{op} makes a float64 on the NPU")
        return originals.get(id(x), OnNpu(x)) if torch.is_tensor(x) else x

    result = tree_map(on_device, result)
    is_view = op.is_view or torch.Tag.inplace_view in op.tags
    return return_and_correct_aliasing(op, args, kwargs, result) if is_view else result


def fusable_attention(q, k, v, attn_mask=None, is_causal=False, **others):
    """torch-npu has a kernel of its own for this, which falls back to slow maths unless these hold."""
    assert q.dim() == k.dim() == v.dim() == 4 and q.shape[-1] % 4 == 0
    if attn_mask is not None and q.device.type == "npu":
        assert attn_mask.dtype == torch.bool and not is_causal and attn_mask.shape[-2:] == (q.shape[2], k.shape[2])
    return plain_attention(q, k, v, attn_mask, is_causal=is_causal, **others)


plain_attention = torch.nn.functional.scaled_dot_product_attention
torch.nn.functional.scaled_dot_product_attention = fusable_attention
kernels = torch.library.Library("aten", "IMPL")
for factory in (aten.empty.memory_format, aten.empty_strided.default, aten.arange.start_step):
    kernels.impl(factory, lambda *args, factory=factory, **kwargs: run(factory, *args, **kwargs), "PrivateUse1")
kernels.impl(
    "_copy_from", lambda source, target, *_: (on_host(target).copy_(on_host(source)), target)[1], "PrivateUse1"
)
kernels.impl("_local_scalar_dense", lambda x: x.host.item(), "PrivateUse1")

MISTAKES = {
    "a CPU operand": lambda x: x * torch.ones(2),
    "a CPU index": lambda x: x.index_select(0, torch.zeros(1, dtype=torch.long)),
    "float64": lambda x: x.double(),
    "NumPy on the device": lambda x: x.numpy(),
}

if __name__ == "__main__":
    from jaxrl.cli import main
    from jaxrl.cli.doctor.self_test import self_test

    commands = [json.loads(command) for command in sys.argv[3:]]
    # `jaxrl doctor` itself would start a process that has no such device.
    statuses = [self_test("torch", "auto") if command == ["doctor"] else main(command) for command in commands]
    trace = {"statuses": statuses, "ops": sorted(ops), "names": sorted(names), "imports_jax": "jax" in sys.modules}

    torch.ones(2, device="npu").logcumsumexp(0)  # known to fall back, through the op that it calls
    trace |= {"calls": calls, "missed": []}
    for mistake, make in MISTAKES.items():
        with contextlib.suppress(RuntimeError, TypeError):
            make(torch.ones(2, device="npu"))
            trace["missed"].append(mistake)
    Path(sys.argv[1]).write_text(json.dumps(trace))
