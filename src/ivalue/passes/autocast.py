"""Turn the `autocast` blocks of a graph into casts, so that no back end needs the mode.

The casts are torch's own two operators, which change only the dtypes and devices that autocast
concerns. Torch has two sets of rules: TorchScript inserts casts by `SCRIPTED`, whatever the
device, and eager code on the CPU, like the programs exported from it, follows `EAGER_CPU`.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from ivalue.ir.constants import constant_node, constant_value, is_constant
from ivalue.ir.graph import Graph
from ivalue.ir.nodes import Block, Node, Value
from ivalue.ir.overloads import node_schema
from ivalue.types import model
from ivalue.types.dtypes import DType
from ivalue.types.model import ClassType, OptionalType, TensorType, Type
from ivalue.types.symbols import qualified

_MANAGERS = frozenset(
    f"__torch__.torch.{package}autocast_mode.autocast"
    for package in ("", "amp.", "cpu.amp.", "cuda.amp.")
)
_TO_REDUCED, _TO_FULL = "aten::_autocast_to_reduced_precision", "aten::_autocast_to_full_precision"


class Rules(NamedTuple):
    """The operators whose tensors are cast to the block's dtype, and those cast to float32."""

    reduced: frozenset[str]
    full: frozenset[str]
    full_on_cuda: frozenset[str] = frozenset()


def _aten(names: str) -> frozenset[str]:
    return frozenset(qualified(names))


_PRODUCTS = _aten(
    "addbmm addmm baddbmm bmm conv1d conv2d conv3d conv_tbc conv_transpose1d linear matmul mm prelu"
)
_LOSSES = _aten(
    "binary_cross_entropy_with_logits cosine_embedding_loss hinge_embedding_loss kl_div l1_loss "
    "margin_ranking_loss mse_loss multi_margin_loss multilabel_margin_loss nll_loss nll_loss2d "
    "smooth_l1_loss soft_margin_loss triplet_margin_loss"
)
SCRIPTED = Rules(
    _PRODUCTS
    | _aten(
        "_convolution addmv addr chain_matmul convolution gru_cell lstm_cell mv rnn_relu_cell "
        "rnn_tanh_cell"
    ),
    _LOSSES
    | _aten(
        "acos add addcdiv addcmul asin atan2 bilinear cdist cosh cosine_similarity cross cumprod "
        "cumsum dist div dot equal erfinv exp expm1 frobenius_norm gelu group_norm index_put "
        "layer_norm log log10 log1p log2 log_softmax logsumexp mul native_layer_norm nuclear_norm "
        "pdist pow prod reciprocal renorm rsqrt sinh softplus sub sum tan tensordot"
    ),
    _aten("softmax"),
)
EAGER_CPU = Rules(
    _PRODUCTS
    | _aten(
        "_addmm_activation _convolution _native_multi_head_attention conv_transpose2d "
        "conv_transpose3d linalg_vecdot mkldnn_rnn_layer scaled_dot_product_attention"
    ),
    _LOSSES
    | _aten(
        "_grid_sampler_2d_cpu_fallback _lu_with_info adaptive_avg_pool3d adaptive_max_pool3d "
        "avg_pool3d binary_cross_entropy cdist cholesky cholesky_inverse cholesky_solve "
        "cross_entropy_loss ctc_loss fake_quantize_per_tensor_affine fft_fft fft_fft2 fft_fftn "
        "fft_hfft fft_ifft fft_ifft2 fft_ifftn fft_ihfft fft_irfft fft_irfft2 fft_irfftn fft_rfft "
        "fft_rfft2 fft_rfftn fractional_max_pool2d fractional_max_pool3d geqrf grid_sampler "
        "grid_sampler_2d grid_sampler_3d huber_loss inverse linalg_cholesky linalg_cholesky_ex "
        "linalg_cond linalg_eig linalg_eigh linalg_eigvals linalg_eigvalsh "
        "linalg_householder_product linalg_inv linalg_inv_ex linalg_lstsq linalg_matrix_rank "
        "linalg_qr linalg_solve linalg_svd linalg_svdvals linalg_tensorinv linalg_tensorsolve "
        "lu_solve max_pool3d max_unpool2d max_unpool3d multilabel_margin_loss_forward nanquantile "
        "orgqr ormqr pinverse poisson_nll_loss polar prod qr quantile reflection_pad1d "
        "reflection_pad2d replication_pad1d replication_pad2d replication_pad3d stft svd trace "
        "triangular_solve view_as_complex"
    ),
)


class Mode(NamedTuple):
    """The state of autocast. Each field is a constant, or the Value that gives it at run time."""

    cuda_enabled: Any = False
    cpu_enabled: Any = False
    cuda_dtype: Any = DType.float16.code
    cpu_dtype: Any = DType.bfloat16.code

    @property
    def is_off(self) -> bool:
        return self.cuda_enabled is False and self.cpu_enabled is False


def is_autocast(manager: Type) -> bool:
    """Whether the subject of a `with` is one of torch's `autocast` classes."""
    return isinstance(manager, ClassType) and manager.name in _MANAGERS


def insert_casts(graph: Graph, rules: Rules, mode: Mode, *, may_use_cuda: bool) -> Graph:
    """Rewrite an inlined graph, which starts in `mode`, and remove its `autocast` blocks."""
    pending: list[tuple[Block, Mode]] = [(graph, mode)]
    for block, outer in pending:
        modes = [outer]
        for node in list(block.nodes()):
            if node.kind == "prim::Enter" and is_autocast(node.input(0).type):
                modes.append(_entered(node, modes[-1]))
                node.output.replace_all_uses_with(node.input(0))
                node.destroy()
            elif node.kind == "prim::Exit" and is_autocast(node.input(0).type):
                modes.pop()
                manager = node.input(0)
                node.destroy()
                _remove_if_unread(manager)
            elif node.blocks:
                pending += [(inner, modes[-1]) for inner in node.blocks]
            elif node.kind == "aten::is_autocast_enabled":
                _answer(node, modes[-1].cuda_enabled)
            elif node.kind == "aten::is_autocast_cpu_enabled":
                _answer(node, modes[-1].cpu_enabled)
            else:
                current = modes[-1] if may_use_cuda else modes[-1]._replace(cuda_enabled=False)
                _cast_inputs(node, rules, current)
    return graph


def _value(known: Any, place: Node) -> Value:
    return known if isinstance(known, Value) else constant_node(known).insert_before(place).output


def _insert(name: str, inputs: Sequence[Any], results: Sequence[Type], place: Node) -> Node:
    kind = name.partition(".")[0]
    values = [_value(each, place) for each in inputs]
    overload = name if kind.startswith("aten::") else None
    node = Node(kind, values, results, location=place.location, overload=overload)
    return node.insert_before(place)


def _setting(enter: Node, name: str, declared: Type) -> Any:
    """Return an attribute of a block's manager: what it was made with, if that can be seen."""
    manager = enter.input(0)
    writes = [
        user
        for user, _ in manager.uses
        if user.kind == "prim::SetAttr" and user.attribute("name") == name
    ]
    is_new = manager.node.kind == "prim::CreateObject"
    if not is_new or len(writes) != 1 or writes[0].block is not manager.node.block:
        return (
            _insert("prim::GetAttr", [manager], [declared], enter)
            .set_attribute("name", name)
            .output
        )
    source = value = writes[0].input(1)
    while source.node.kind == "prim::unchecked_cast":
        source = source.node.input(0)
    return constant_value(source) if is_constant(source) else value


def _entered(enter: Node, outer: Mode) -> Mode:
    device = _setting(enter, "device", model.STR)
    inner = _setting(enter, "_enabled", model.BOOL), _setting(enter, "fast_dtype", model.INT)

    def chosen(name: str, *unchanged: Any) -> Sequence[Any]:
        if not isinstance(device, Value):
            return inner if device == name else unchanged
        is_named = _insert("aten::eq.str", [device, name], [model.BOOL], enter).output
        branch = _insert("prim::If", [is_named], [model.BOOL, model.INT], enter)
        for settings in inner, unchanged:
            block = branch.add_block()
            for setting in settings:
                block.add_output(_value(setting, block.return_node))
        return branch.outputs

    cuda_enabled, cuda_dtype = chosen("cuda", outer.cuda_enabled, outer.cuda_dtype)
    cpu_enabled, cpu_dtype = chosen("cpu", outer.cpu_enabled, outer.cpu_dtype)
    return Mode(cuda_enabled, cpu_enabled, cuda_dtype, cpu_dtype)


def _remove_if_unread(manager: Value) -> None:
    uses, creation = manager.uses, manager.node
    is_unread = all(user.kind == "prim::SetAttr" and offset == 0 for user, offset in uses)
    if is_unread and creation.kind == "prim::CreateObject":
        for user, _ in uses:
            user.destroy()
        creation.destroy()


def _answer(query: Node, enabled: Any) -> None:
    if enabled is not False:  # otherwise the caller's own mode decides
        query.output.replace_all_uses_with(_value(enabled, query))
        query.destroy()


def _cast_inputs(node: Node, rules: Rules, mode: Mode) -> None:
    if node.kind in rules.full_on_cuda:
        mode = mode._replace(cpu_enabled=False)
    if mode.is_off:
        return
    if node.kind == "prim::CallMethod" and isinstance(node.input(0).type, model.InterfaceType):
        problem = "autocast cannot follow a call through an interface"
        _insert("prim::RaiseException", [problem], [], node)
    is_full = node.kind in rules.full or node.kind in rules.full_on_cuda
    if not (is_full or node.kind in rules.reduced) or node_schema(node).is_mutable:
        return
    cast, options = (_TO_FULL, mode[:2]) if is_full else (_TO_REDUCED, mode)
    casts = {value: _cast(value, cast, options, node) for value in dict.fromkeys(node.inputs)}
    node.set_inputs([casts[value] for value in node.inputs])


def _cast(value: Value, cast: str, options: Sequence[Any], place: Node) -> Value:
    if isinstance(value.type, TensorType):
        return _insert(cast, [value, *options], [model.TENSOR], place).output
    if value.node.kind == "prim::ListConstruct" and value.type.parts == (model.TENSOR,):
        items = [_cast(item, cast, options, place) for item in value.node.inputs]
        return _insert("prim::ListConstruct", items, [value.type], place).output
    if not (isinstance(value.type, OptionalType) and isinstance(value.type.item, TensorType)):
        return value
    is_none = _insert("aten::__is__", [value, None], [model.BOOL], place).output
    branch = _insert("prim::If", [is_none], [OptionalType(model.TENSOR)], place)
    branch.add_block().add_output(value)
    present = branch.add_block()
    tensor = present.add("prim::unchecked_cast", [value], [model.TENSOR]).output
    present.add_output(_cast(tensor, cast, options, present.return_node))
    return branch.output
