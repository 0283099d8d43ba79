"""The compiler for a CPU against torch. Each test is one program, since each program costs a run of the compiler."""

import functools
import itertools
import math
import platform
import random

import pytest
import torch
from torch.nn import functional
from torch.testing import assert_close

from alf_lite import context
from alf_lite.compile import markers
from alf_lite.compile.cpp import library, products
from alf_lite.compile.cpp.library import Library
from alf_lite.compile.cpp.program import LoadedProgram, Program
from alf_lite.compile.cpp.steps import TorchCall
from alf_lite.compile.function import _Variant
from alf_lite.compile.tracer import size_of, trace_call
from alf_lite.errors import WorkerError
from alf_lite.networks.recurrent import Recurrent
from alf_lite.ops import devices
from alf_lite.ops.sequences import scan
from alf_lite.system.machine import torch_threads

pytestmark = pytest.mark.compiles

SPECIAL = torch.tensor([0.0, 1.0, -1.0, 0.5, 2.5, 1e-20, 1e-40, -200, 200, math.inf, -math.inf, math.nan])


def traced(function, arguments):
    _, trace = trace_call(lambda given: function(*given), arguments, devices.HOST)
    assert trace.refusal is None
    return trace


def compiled(function, arguments):
    """A function of such arguments, and the operations that it leaves to torch."""
    program = Program(trace := traced(function, arguments))
    variant = _Variant(trace, context.current())
    variant.start_running(LoadedProgram(program, Library(program.source).finished()), len(arguments))

    def run(*given):
        return variant.run(given, lends=False)

    return run, {each.operation.overloadpacket.__name__ for each in program.steps if isinstance(each, TorchCall)}


def check(function, make, left_to_torch=(), **tolerance):
    """It is traced on other values than those that it is checked on."""
    run, calls = compiled(function, make())
    for seed in range(2):
        given = make()
        torch.manual_seed(seed)
        found = run(*given)
        torch.manual_seed(seed)
        assert_close(found, function(*given), equal_nan=True, **tolerance or {"atol": 2e-5, "rtol": 2e-5})
    assert calls == set(left_to_torch)


def with_gradients(function, *inputs):
    inputs = [each.detach().requires_grad_() for each in inputs]
    result = function(*inputs)
    weights = torch.arange(result.numel()).view(result.shape).float().sin()
    return result.detach(), torch.autograd.grad((result * weights).sum(), inputs)


def test_functions_of_floats_are_exact_to_rounding_over_their_whole_range():
    names = "exp", "expm1", "log", "log1p", "tanh", "sigmoid", "sqrt"
    sizes = torch.logspace(-36, 36, 50_001)
    values = torch.cat([sizes, -sizes, torch.linspace(-90, 90, 100_001), SPECIAL])
    run, _ = compiled(lambda x: {name: getattr(x, name)() for name in (*names, "sin", "cos")}, [values])
    found, is_usual = run(values), ~(values.abs() > 1e7) | values.isinf()
    for name in names:
        assert_close(found[name], getattr(values.double(), name)().float(), atol=1e-38, rtol=5e-7, equal_nan=True)
    for name in "sin", "cos":
        wanted = getattr(values.double(), name)().float()
        assert_close(found[name][is_usual], wanted[is_usual], atol=2e-9, rtol=2e-7, equal_nan=True)
    assert all(found[name].nan_to_num().abs().max() <= 1 for name in ("tanh", "sin", "cos"))


def test_elementwise_operations_on_every_pair_of_special_values():
    binary = "add", "sub", "mul", "div", "maximum", "minimum", "eq", "ne", "lt", "le", "gt", "ge", "logical_and"
    unary = "neg", "abs", "sign", "relu", "floor", "ceil", "round", "reciprocal", "isnan", "isinf", "nan_to_num", "bool"

    def function(x, y):
        found = {name: getattr(x, name)(y) for name in (*binary, "logical_or", "logical_xor", "clamp_min", "clamp_max")}
        found |= {name: getattr(x, name)() for name in (*unary, "logical_not")}
        found |= {f"power {each}": x.abs().pow(each) for each in (1, 2, 3, 0.5, -1, -2, 0.7)}
        more = x.clamp(-1, 2), x.clamp(y, None), x.nan_to_num(3, 4, 5), x.where(x > y, y), x.masked_fill(y < 0, 7)
        return found, more, 2 - x, 0.9**y, x.add(y, alpha=3), x.sub(y, alpha=3), x.remainder(2), x.sgn()

    check(function, lambda: [SPECIAL[:, None].clone(), SPECIAL[torch.randperm(len(SPECIAL))]])


def test_integers_wrap_round_and_promote_as_in_torch():
    def function(a, b, small, flags):
        sums = a // b, a % b, a // -1, a / b, a * 0.5, a < 0.5, small + 200, small * a, small > a, ~small, ~flags, a & b
        floats = (a * 0.37) // b, (a * 0.37).long(), a.double() + 1e-10, small.float() / 255, a.sign(), a.abs(), a ^ b
        counts = torch.arange(19), torch.arange(3, 40, 2), torch.arange(0, 1, 0.25), a.new_full((2,), 2**60) + 1
        return sums, floats, counts, flags + flags, flags.sum(), flags | (a > 0), small.amax(), (-a.abs()).amax()

    def make():
        a, b = torch.randint(-20, 20, (2, 70))
        return [a.clone(), b + (b == 0), torch.randint(256, (70,), dtype=torch.uint8), torch.rand(70) < 0.5]

    check(function, make, atol=1e-6, rtol=0)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_types_of_16_bits_round_as_in_torch(dtype):
    every = torch.arange(-(2**15), 2**15).short().view(dtype)

    def make():
        return [torch.cat([every.float() * (1 + torch.randint(32, every.shape) / 2**12), SPECIAL]), every]

    check(lambda x, small: (x.to(dtype), small.float(), (x.to(dtype) * 3).float(), small > 0.1), make, atol=0, rtol=0)


@pytest.mark.parametrize("shape", [(5, 2), (3, 51), (37, 3, 16)], ids=str)
def test_reductions_along_each_dimension_with_ties_and_nan(shape):
    def function(x):
        names = "sum", "mean", "amax", "amin", "argmax", "argmin", "logsumexp", "softmax", "log_softmax"
        along = {(name, dim): getattr(x, name)(dim) for name in names for dim in (0, -1)}
        whole = x.sum(), x.max(), x.min(), x[0].norm(), x.sum((0, 1), keepdim=True), (x > 1).any(0), (x > -2).all()
        return along, whole, tuple(x.max(1)), tuple(x.min(0, keepdim=True))

    def make():
        x = torch.randn(shape).round()
        x[-1, -1], x[1, 0] = math.nan, -math.inf
        return [x]

    check(function, make)


def test_layers_and_their_gradients():
    layers = [
        *(getattr(functional, name) for name in ("relu", "elu", "leaky_relu", "silu", "softplus", "tanh", "sigmoid")),
        lambda x: functional.elu_(x * 1),
        lambda x: x.softmax(1) + x.log_softmax(0),
        lambda x: functional.layer_norm(x, (20,)),
        lambda x: functional.layer_norm(x, (20,), x[0], x[1]),
        lambda x: functional.layer_norm(x, x.shape, x, x),
        lambda x: functional.smooth_l1_loss(x, x[:1].expand_as(x).detach(), reduction="none", beta=0.5),
        lambda x: x[1:, 2:15:3].lerp(x[-1, :5], 0.7).addcmul(x[0, :5], x[2, :5], value=2).addcdiv(x[0, 0], x[1, 1] + 9),
        lambda x: functional.pad(torch.stack([x, -x], 1), (1, 2, -1, 1), value=3),
        lambda x: torch.cat([x[:, :0], x, x[:, 3:4].amin(1, keepdim=True)], -1),
    ]
    check(
        lambda x: [with_gradients(each, x) for each in layers], lambda: [2 * torch.randn(7, 20)], atol=1e-4, rtol=1e-4
    )


def test_picking_and_scattering():
    def function(x, index):
        rows, twice = index[:, 0], index[:, :1].expand(6, 20)
        picks = [
            lambda x: x.index_select(0, rows),
            lambda x: x.index_select(-1, rows),
            lambda x: x.gather(1, index),
            lambda x: x[index - 6],
            lambda x: x[rows[:, None], index],
            lambda x: x[None][:, rows],
            lambda x: functional.embedding(index, x),
            lambda x: x.scatter_add(1, twice, x * x),
            lambda x: x.index_add(0, rows, x),
        ]
        changed = x.clone()
        changed[rows] = changed * 2
        others = x.scatter(1, index, 2.0), x.index_copy(0, rows[:1], x[:1]), x.scatter_add(1, index, x), x[2, rows[0:1]]
        return [with_gradients(each, x) for each in picks], changed, others

    check(function, lambda: [torch.randn(6, 20), torch.randint(6, (6, 3))])


def test_rows_that_are_picked_and_then_not_used_are_not_read():
    def function(table, slots, rows):
        steps = table.index_select(0, slots.flatten()).view(6, 5, 20)
        return steps[0].sin(), steps.flatten(0, 1).index_select(0, rows)

    def make():
        return [torch.randn(50, 20), torch.randint(50, (6, 5)), torch.randint(30, (5,))]

    check(function, make)
    assert Program(traced(function, make())).nbytes < 6 * 5 * 20 * 4


@pytest.mark.parametrize(("threads", "without"), [(2, ""), (1, "-mno-avx512f"), (1, "-mno-avx")])
def test_products_of_every_kind_of_shape_and_layout_with_each_width_of_vector(threads, without, monkeypatch):
    if without and platform.machine() != "x86_64":
        pytest.skip("these are the flags of x86-64")
    monkeypatch.setattr(library, "_PROCESSOR", f"{library._PROCESSOR} {without}")
    sizes = [
        *itertools.product((1, 3, 51), repeat=3),
        (256, 300, 65),
        (25, 17, 129),
        (8, 64, 80),
        (9, 40, 17),
        (9, 40, 35),
        (130, 128, 12),
    ]

    def function(x):
        found = [x[:40, :20] @ x[0, :20], x[0] @ x[1], x[:50, :30].expand(2, -1, -1).bmm(x[:60, :20].view(2, 30, 20))]
        for rows, inner, columns in sizes:
            found.append(x[:rows, :inner] @ x[:inner, :columns])
            found.append(x[:inner, :rows].T @ x[:inner, :columns])
            found.append(functional.linear(x[:rows, :inner], x[:columns, :inner], x[0, :columns]))
        return found, (x * x).sum(1), x.tanh()

    with torch_threads(threads):
        check(function, lambda: [torch.randn(300, 300)], atol=2e-4, rtol=1e-4)


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=str)
def test_convolutions_and_their_gradients(layout):
    def function(*given):
        def convolved(images, filters, bias, **settings):
            return functional.conv2d(images.contiguous(memory_format=layout), filters, bias, **settings)

        settings = {}, {"stride": (3, 2)}
        return [with_gradients(functools.partial(convolved, **each), *given) for each in settings]

    check(function, lambda: [torch.randn(4, 5, 9, 8), torch.randn(17, 5, 2, 3), torch.randn(17)], atol=1e-4, rtol=1e-4)


def test_what_has_no_rule_is_left_to_torch_and_draws_the_same_random_numbers():
    def function(x):
        noise = torch.randn_like(x) + torch.empty_like(x).exponential_()
        others = x.double() @ x.double().T, torch.addmm(x[:, :3], x, x.T, beta=2), x.div(2, rounding_mode="floor")
        return tuple((x.T * 2).sort(0)), x[1:].cumsum(1) + 1, noise, others, torch.max(x, noise)

    left = "randn_like", "exponential_", "mm", "addmm", "div", "sort", "cumsum"
    check(function, lambda: [torch.randn(3, 5)], left)


def random_program(seed, state, x):
    """Views of views, overlapping reads and writes in place, of temporaries and of tensors that outlive the call."""
    choose, values = random.Random(seed), [x * 1, *state]

    def some_view(value):
        for _ in range(choose.randrange(3)):
            start, dim = choose.randrange(3), choose.randrange(2)
            views = [value.T, value.narrow(dim, start, len(value) - 2) if min(value.shape) > 4 else value]
            value = choose.choice([*views, value.view(-1).view(value.shape)] if value.is_contiguous() else views)
        start = [choose.randrange(size - 3) for size in value.shape]
        return value[start[0] : start[0] + 4, start[1] : start[1] + 4]

    for _ in range(12):
        a, b = (choose.choice(values) for _ in range(2))
        a, b = (a, choose.choice([b, b.T])) if a.shape == b.shape and choose.random() < 0.6 else map(some_view, (a, b))
        steps = [
            lambda a, b: a + b,
            lambda a, b: a.sin() * b[0],
            lambda a, b: a - b.mean(1, keepdim=True),
            lambda a, b: a.clone(),
            lambda a, b: a.mul_(0.5),
            lambda a, b: a.copy_(b.clone()),
            lambda a, b: a.add_(b.cos()),
            lambda a, b: torch.cat([a[1:], b[:1]]),
        ]
        values.append(choose.choice(steps)(a, b))
    return [each + 0 for each in choose.sample(values, 3)]


def test_random_programs_of_views_and_writes_in_place():
    def everything(states, x):
        return [random_program(seed, state, x) for seed, state in enumerate(states)]

    def fresh():
        torch.manual_seed(0)
        return [[torch.randn(6, 6) for _ in range(2)] for _ in range(30)]

    ours, theirs, x = fresh(), fresh(), torch.randn(6, 6)
    run, _ = compiled(functools.partial(everything, ours), [x])
    everything(theirs, x)
    assert_close((run(x), ours), (everything(theirs, x), theirs), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("is_decoupled", [False, True])
def test_adam(is_decoupled):
    def step(state, gradient):
        settings = {"lr": 0.1, "beta1": 0.9, "beta2": 0.999, "weight_decay": 0.5, "eps": 1e-3}
        devices.add_to_each(state[3], 1)
        devices.adam_step(is_decoupled, state[0], [gradient.clone()], *state[1:], **settings)

    ours, theirs = ([[torch.ones(21)], [torch.zeros(21)], [torch.zeros(21)], [torch.zeros(())]] for _ in range(2))
    gradients = torch.randn(4, 21)
    run, calls = compiled(functools.partial(step, ours), [gradients[0]])
    for index, gradient in enumerate(gradients):
        step(theirs, gradient)
        index and run(gradient)
    assert_close(ours, theirs)
    assert not calls


def test_a_bad_index_or_divisor_is_an_error_and_the_next_call_works():
    run, _ = compiled(lambda x, i: (x.gather(0, i), 12 // i), given := [torch.arange(3.0), torch.tensor([1])])
    for index, error in (3, IndexError), (-1, IndexError), (0, ZeroDivisionError):
        with pytest.raises(error, match="compile = False"):
            run(given[0], torch.tensor([index]))
    assert_close(run(*given), (torch.ones(1), torch.tensor([12])))


def test_a_tensor_that_was_given_new_data_is_followed_unless_its_shape_differs():
    held = torch.ones(3)
    run, _ = compiled(lambda x: x + held, [torch.ones(3)])
    run(torch.ones(3))
    held.data = torch.zeros(3)
    assert run(torch.ones(3)).tolist() == [1, 1, 1]
    held.data = torch.zeros(2)
    with pytest.raises(RuntimeError, match="other data"):
        run(torch.ones(3))


def test_the_source_depends_on_no_number_and_no_size_of_a_table_and_does_not_grow_with_a_recurrence():
    def source(weight, size, steps):
        table, cell = torch.zeros(size, 8), torch.nn.GRUCell(8, 8).requires_grad_(False)

        def unrolled(x):
            states = itertools.accumulate(range(steps), lambda state, _: cell(x, state), initial=x)
            return weight * [*states][-1]

        def function(x, index):
            return with_gradients(unrolled, x + table[index % size])

        return Program(traced(function, [torch.zeros(4, 8), torch.arange(4)])).source

    assert source(1.0, 10, 4) == source(0.3, 1000, 4)
    assert len(source(1.0, 10, 256)) < 1.2 * len(source(1.0, 10, 128))


def test_a_compiler_that_fails_gives_its_message_and_leaves_nothing(tmp_path):
    with pytest.raises(WorkerError, match="nonsense"):
        Library("nonsense").finished()
    Library("int abandoned;")
    assert not [*(tmp_path / ".cache/alf_lite").iterdir()]


@pytest.mark.skipif(not products._takes_bfloat16(), reason="this processor leaves them to torch")
def test_products_of_bfloat16_are_summed_in_floats_and_rounded_once():
    sizes = [(256, 300, 65), (25, 18, 129), (8, 8, 8), (9, 41, 17), (1, 64, 64), (40, 16, 3)]

    def function(x):
        found = [x[1:, 1:41] @ x[:40], x[:40:2, :60:3] @ x[:20], x[:50].expand(2, -1, -1).bmm(x.view(2, 300, 150))]
        for rows, inner, columns in sizes:
            found.append(x[:rows, :inner] @ x[:inner, :columns])
            found.append(x[:inner, :rows].T @ x[:inner, :columns])
            found.append(functional.linear(x[:rows, :inner], x[:columns, :inner], x[0, :columns]))
        return found

    x = torch.randint(-40, 40, (300, 300)).bfloat16()  # Their sums are exact in floats.
    run, calls = compiled(function, [x.flip(0)])
    assert not calls
    assert_close(run(x), [each.bfloat16() for each in function(x.double())], atol=0, rtol=0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_sums_over_many_rows_are_exact_and_the_same_on_any_number_of_threads(dtype):
    def function(x, y):
        return x.T @ y, x[:, :3].T @ y, x[2:].T @ y[2:], y.sum(0), y[:, :2] @ x[:2], y[:, :1] @ x[:20, :1].T

    whole, fractions = ([each(1024, size).to(dtype) for size in (32, 48)] for each in (whole_numbers, torch.randn))
    found = []
    for threads in (1, 2):
        with torch_threads(threads):
            run, _ = compiled(function, fractions)
            assert_close(
                run(*whole), [each.to(dtype) for each in function(*map(torch.Tensor.double, whole))], atol=0, rtol=0
            )
            found.append(run(*fractions))
    assert_close(*found, atol=0, rtol=0)


def whole_numbers(*shape):
    return torch.randint(-9, 9, shape)


def test_a_loop_reads_what_its_last_turn_wrote_and_asks_the_host_at_each_turn():
    def function(x):
        total, kept, asked = x[0] * 2, torch.empty_like(x), itertools.cycle(range(len(x)))
        early = total + 1

        def step(turn):
            total.copy_(total.roll(1) * 0.5 + x.index_select(0, turn)[0] * markers.on_host(asked.__next__))
            kept.index_copy_(0, turn, (total + torch.rand_like(total))[None])

        markers.repeat(len(x), step, x.device)
        return early * 3, total + 1, kept

    check(function, lambda: [torch.randn(6, 20)], left_to_torch=("roll", "rand_like"))


@pytest.mark.parametrize("cell", ["lstm", "gru"])
def test_a_recurrence_has_torchs_gradients_in_a_trace_that_does_not_grow_with_its_length(cell):
    layer = Recurrent(5, 16, cell)

    def function(x, is_first, state):
        x, state = x.detach().requires_grad_(), state.detach().requires_grad_()
        outputs = layer(x, tuple(state) if cell == "lstm" else state[0], is_first)[0]
        return outputs.detach(), torch.autograd.grad(outputs.sin().sum(), [x, state, *layer.parameters()])

    def make(length=9):
        return [torch.randn(length, 4, 5), torch.rand(length, 4) < 0.3, torch.randn(2, 4, 16)]

    check(function, make, atol=1e-4, rtol=1e-4)
    assert len({size_of(traced(function, make(length)).graph, as_run=False) for length in (3, 60)}) == 1


def test_a_traced_recurrence_has_a_second_derivative():
    layer, is_first = Recurrent(5, 16, "lstm"), torch.rand(4, 3) < 0.3

    def function(x):
        weights, state = [*layer.parameters()], (torch.ones(3, 16),) * 2
        outputs = scan(layer.forward, x, state, is_first) if markers.tracer is None else layer(x, state, is_first)[0]
        first = torch.autograd.grad(outputs.square().sum(), weights, create_graph=True)
        return torch.autograd.grad(sum(each.sin().sum() for each in first), weights)

    x = torch.randn(4, 3, 5)
    assert_close(trace_call(lambda given: function(*given), [x], devices.HOST)[0], function(x), atol=1e-3, rtol=1e-3)
