"""An "npu" device written in Python. `install()` changes the whole process, so tests use `run_tests` for a new one.

It defers every operation that works in place (see `stand_in_npu`), refuses mixed devices, counts launches and host
syncs, notes what Ascend would run on its AI CPU, and refuses the copies that would corrupt a FRACTAL_NZ tensor.
"""

import subprocess
import sys
import types
from functools import partial
from pathlib import Path

import pytest
import stand_in_npu
import torch
import torch.distributed as dist
from stand_in_npu import current_stream, note
from torch.utils import backend_registration
from torch.utils._pytree import tree_leaves, tree_map

ND, FRACTAL_NZ = 2, 29
_READS = ("_local_scalar_dense", "nonzero", "equal", "bincount", "masked_select", "_unique2")
_libraries = []
_options = {"ALLOW_INTERNAL_FORMAT": b"disable"}  # the default on A2 and A3


def run_tests(path, *arguments):
    """Run the tests of one file in a process that has the device, and fail with their output."""
    if not hasattr(backend_registration, "_setup_privateuseone_for_python_backend"):
        pytest.skip("this torch has no Python back ends")
    program = (
        f"import sys; sys.path.insert(0, {str(Path(__file__).parent)!r}); import python_npu, pytest; "
        "python_npu.install(); sys.exit(pytest.main(sys.argv[1:]))"
    )
    command = [sys.executable, "-c", program, "-q", "-p", "no:cacheprovider", str(path), *arguments]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout[-20000:] + done.stderr[-3000:]


class NpuTensor(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, host, form=ND, whole=True, fresh=False):
        with torch.inference_mode(host.is_inference()):
            tensor = torch.Tensor._make_wrapper_subclass(
                cls, host.shape, host.stride(), host.storage_offset(), dtype=host.dtype, device=torch.device("npu:0")
            )
        tensor.host, tensor.form, tensor.whole, tensor.fresh = host, form, whole, fresh
        return tensor

    def __repr__(self):
        return f"NpuTensor({self.host})"

    def tolist(self):
        return self.cpu().tolist()

    def data_ptr(self):
        return self.host.data_ptr()

    @classmethod
    def __torch_dispatch__(cls, operation, types, args=(), kwargs=None):
        kwargs, name = dict(kwargs or {}), operation.overloadpacket.__name__
        composite = torch._C._dispatch_has_kernel_for_dispatch_key(operation.name(), "CompositeImplicitAutograd")
        if composite and (result := operation.decompose(*args, **kwargs)) is not NotImplemented:
            return result
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
        to_host = kwargs.get("device") is not None and torch.device(kwargs["device"]).type == "cpu"
        _judge(operation, name, args, kwargs, tensors, to_host)
        if kwargs.get("device") is not None:
            kwargs["device"] = torch.device("cpu")
        work = partial(operation, *tree_map(_on_host, args), **tree_map(_on_host, kwargs))
        first, stream = tensors[0], current_stream()
        if operation.is_view:
            whole = first.whole and name in ("detach", "alias")
            return tree_map(lambda view: NpuTensor(view, first.form, whole), work())
        if operation._schema.is_mutable:
            target = kwargs.get("out", args[0])
            stream.queue(work)
            # Making a tensor is not deferred, since ranks that are threads share some.
            if (getattr(target, "fresh", False) or _blocks(name, args, kwargs, tensors)) and not stream.graph:
                stream.run()
            for tensor in tensors:
                tensor.fresh = False
            return target if operation._schema.returns else None
        if not name.startswith(("empty", "new_empty")):
            stream.run()
        result = work()
        if stream.graph:
            stream.queue(lambda: tree_map(torch.Tensor.copy_, result, work()))
        form = first.form if name in ("clone", "empty_like") and first.whole else ND
        return result if to_host else tree_map(lambda t: NpuTensor(t, form) if torch.is_tensor(t) else t, result)


def _on_host(value):
    return value.host if isinstance(value, NpuTensor) else value


def _blocks(name, args, kwargs, tensors):
    crosses = name == "copy_" and not all(isinstance(tensor, NpuTensor) for tensor in tensors)
    return crosses and not (args[2] if len(args) > 2 else kwargs.get("non_blocking"))


def _judge(operation, name, args, kwargs, tensors, to_host):
    mixed = any(not isinstance(tensor, NpuTensor) and tensor.dim() for tensor in tensors)
    if mixed and name not in ("copy_", "index", "index_put_"):
        raise RuntimeError(f"{name} mixes cpu and npu")
    formatted = [tensor.whole for tensor in tensors if getattr(tensor, "form", ND) != ND]
    if name == "copy_" and formatted and formatted != [True, True]:
        raise RuntimeError("this copy would corrupt a FRACTAL_NZ tensor, or read it in the wrong order")
    masks = name == "index" and any(tensor.dtype is torch.bool for tensor in tensors[1:])
    if name in _READS or to_host or masks or (mixed and name != "copy_") or _blocks(name, args, kwargs, tensors):
        note("sync", name)
    elif not operation.is_view and not name.startswith(("empty", "new_empty", "_unsafe_view")):
        note("launch", name)
    first = tensors[0]
    if (
        (name.startswith(("scatter", "cumsum")) and first.dtype is torch.int64)
        or (name == "sort" and not first.is_floating_point())
        or (name == "gather" and not first.is_contiguous())
        or name == "searchsorted"
    ):
        note("ai_cpu", name)


def _make(operation, *args, **kwargs):
    return NpuTensor(operation(*args, **kwargs | {"device": torch.device("cpu"), "pin_memory": None}), fresh=True)


def _copy_from(source, target, non_blocking=False):
    note("sync", "copy_")
    _on_host(target).copy_(_on_host(source))
    return target


class _Config:
    """As torch_npu's, which can be written but not read."""

    def __setattr__(self, name, value):
        _options[name.upper()] = b"enable" if value else b"disable"


def _format_cast(tensor, form):
    form = form if _options["ALLOW_INTERNAL_FORMAT"] == b"enable" else ND
    return tensor if tensor.form == form else NpuTensor(tensor.clone().host, int(form))


def _through_host(collective):
    def call(*args, **kwargs):
        tensors = [leaf for leaf in tree_leaves(args) if isinstance(leaf, NpuTensor)]
        if tensors:
            current_stream().run()
        return collective(*tree_map(_on_host, args), **kwargs)

    return call


def install():
    """Register the device, and a `torch_npu` that knows formats. The usual collectives reach gloo."""
    module, defaults = types.ModuleType("npu"), backend_registration._DummyBackendModule()
    vars(module).update({name: getattr(defaults, name) for name in dir(defaults) if not name.startswith("__")})
    vars(module).update({name: value for name, value in vars(stand_in_npu).items() if not name.startswith("_")})
    backend_registration._setup_privateuseone_for_python_backend("npu", module)
    torch_npu = sys.modules["torch_npu"] = types.ModuleType("torch_npu")
    torch_npu.__spec__ = types.SimpleNamespace(name="torch_npu")
    vars(torch_npu).update(npu=module, get_npu_format=lambda tensor: tensor.form, npu_format_cast=_format_cast)
    module.config, torch_npu._C = _Config(), types.SimpleNamespace(_npu_getOption=_options.get)
    aten, library = torch.ops.aten, torch.library.Library("aten", "IMPL")
    _libraries.append(library)
    for operation in (
        aten.empty.memory_format,
        aten.empty_strided.default,
        *map(aten.arange.__getattr__, ("default", "start", "start_step")),
    ):
        library.impl(operation, partial(_make, operation), "PrivateUse1")
    library.impl("_copy_from", _copy_from, "PrivateUse1")
    torch.Tensor.pin_memory = lambda tensor: tensor
    for name in ("all_gather", "all_to_all_single", "all_reduce"):
        setattr(dist, name, _through_host(getattr(dist, name)))
