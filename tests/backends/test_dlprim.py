"""What pytorch_dlprim needs besides single ops."""

import copy
import io
import warnings

import pytest
import torch
import torch.nn.functional as F
from backends.dlprim import WITHOUT_KERNELS
from support import assert_same_as_cpu, python, rand, routes, with_gradients
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import autoshim
from autoshim._torch.dispatch import CAN_SAVE_KERNELS
from autoshim.backends.dlprim.patches import memory
from autoshim.session import session

pytestmark = [pytest.mark.dlprim, pytest.mark.usefixtures("shimmed")]


def test_rotary_rates_and_rms_norm_stay_on_the_device(device):
    def parts_of_a_llama(x):
        with autoshim.profile(max_cpu_calls=0):
            rates = 1.0 / 10000.0 ** (torch.arange(0, 8, 2, device=x.device).float() / 8)
            return rates, x * (x.pow(2).mean(-1, keepdim=True) + 1e-6).rsqrt()

    assert_same_as_cpu(device, parts_of_a_llama, rand(2, 8))


def test_a_training_step_of_a_classifier_stays_on_the_device(device):
    def step(images, weight, labels):
        with autoshim.profile(max_cpu_calls=0):
            features = F.batch_norm(F.conv2d(images, weight), None, None, training=True).relu()
            loss = F.cross_entropy(F.max_pool2d(features, 2).mean((2, 3)), labels)
            return loss, torch.autograd.grad(loss, weight)

    assert_same_as_cpu(device, step, rand(2, 2, 6, 6), rand(3, 2, 3, 3).requires_grad_(), torch.tensor([2, 0]))


@pytest.mark.parametrize("options", [{"stride": 2, "padding": 1, "ceil_mode": True}, {"stride": (1, 2), "dilation": 2}])
def test_a_max_pool_gives_the_gradient_to_the_first_of_equals(options, device):
    images = rand(2, 6, 7).round().requires_grad_()
    with autoshim.profile(max_cpu_calls=0):
        assert_same_as_cpu(device, with_gradients(lambda x: F.max_pool2d(x, (3, 2), **options)), images)


@pytest.mark.parametrize("route", ["kernel", "rewrite"])
def test_where_lets_nothing_of_the_other_side_through(route, device, enable):
    enable(WITHOUT_KERNELS * (route == "rewrite"))
    special = torch.tensor([torch.nan, torch.inf, -0.0, 1.5])
    with autoshim.profile() as profile:
        assert_same_as_cpu(device, torch.where, torch.tensor([[True], [False]]), special, rand(4), rtol=0, atol=0)
    assert routes(profile) == {"where": route}


@pytest.mark.parametrize("policy", ["", WITHOUT_KERNELS], ids=["kernels", "no kernels"])
@pytest.mark.parametrize("is_reentrant", [True, False])
def test_checkpointing_replays_the_same_dropout(is_reentrant, policy, device, enable):
    enable(policy)
    x = torch.ones(256, device=device, requires_grad=True)
    kept = checkpoint(F.dropout, x, use_reentrant=is_reentrant)
    kept.sum().backward()
    assert 0 < kept.count_nonzero() < 256
    assert torch.equal(x.grad, kept)


@pytest.mark.parametrize("policy", ["", WITHOUT_KERNELS], ids=["kernels", "no kernels"])
def test_fork_rng_leaves_later_draws_as_they_were(policy, device, enable):
    def draws(seed, forks):
        torch.manual_seed(seed)
        first = torch.rand(4, device=device).tolist()
        if forks:
            with torch.random.fork_rng(device_type=device.type):
                torch.randn(9, device=device)
        return first, torch.rand(4, device=device).tolist()

    enable(policy)
    first, second = draws(1, forks=True)
    assert (first, second) == draws(1, forks=False) != draws(2, forks=False) and first != second


def test_a_seed_that_was_set_before_enable_counts(device):
    def draw(seed):
        with session.apply(None):
            if seed:
                torch.manual_seed(seed)
        return torch.rand(4, device=device).tolist()

    assert draw(1) == draw(1) != draw(None) != draw(None) != draw(2)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_narrow_floats_are_plain_tensors_of_two_bytes_that_train_on_the_device(dtype, device):
    def step(images, filters, weight, labels):
        with autoshim.profile(max_cpu_calls=0):
            features = F.batch_norm(F.conv2d(images, filters), None, None, training=True).mean((2, 3))
            loss = F.cross_entropy(F.linear(F.layer_norm(features, [4]), weight), labels)
            return loss, *torch.autograd.grad(loss, (filters, weight))

    inputs = [rand(*shape, seed=n).to(dtype) for n, shape in enumerate([(6, 2, 6, 6), (4, 2, 3, 3), (3, 4)])]
    moved, labels = [each.to(device).requires_grad_() for each in inputs], torch.arange(6) % 3
    assert type(moved[0]) is torch.Tensor and moved[0].untyped_storage().nbytes() == inputs[0].nbytes
    wanted = step(*(each.float().requires_grad_() for each in inputs), labels)
    for got, want in zip(step(*moved, labels.to(device)), wanted, strict=True):
        assert got.dtype == dtype and (got.cpu() - want).norm() < 8 * torch.finfo(dtype).eps * want.norm()


@pytest.mark.parametrize("policy", ["", WITHOUT_KERNELS], ids=["kernels", "no kernels"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64])
def test_a_checkpoint_loads_on_the_device_that_it_came_from(dtype, policy, device, enable):
    enable(policy)
    torch.save({"w": torch.arange(6.0).to(device).to(dtype)[2:]}, file := io.BytesIO())
    loaded = torch.load(io.BytesIO(file.getvalue()))["w"]
    assert (loaded.device, loaded.dtype, loaded.tolist()) == (device, dtype, [2, 3, 4, 5])


def test_a_product_past_the_backends_indices_is_made_in_pieces_or_refused(device, monkeypatch):
    monkeypatch.setattr(memory, "MAX_ELEMENTS", 2**18)
    monkeypatch.setattr("autoshim.backends.dlprim.kernels.tiles.is_needed", lambda *_: False)
    with autoshim.profile() as profile:
        assert_same_as_cpu(device, torch.mm, rand(600, 8), rand(8, 500, seed=1))
    assert routes(profile)["mm"] == "reshape"
    with pytest.raises(torch.cuda.OutOfMemoryError, match="262,145 elements is past the backend's limit"):
        torch.dot(*torch.ones(2, 2**18 + 1, device=device))


def test_the_device_has_its_own_name_and_memory(device):
    described = torch.ocl.get_device_properties(0)
    own = session.installations["PrivateUse1"].backend.queue(device).commands.device
    assert (described.name, described.total_memory) == (own.name.strip(), own.global_mem_size)
    before, kept = torch.ocl.memory_reserved(), torch.empty(2**20 + 1, dtype=torch.uint8, device=device)
    assert torch.ocl.memory_reserved() - before == 2**21 > kept.nbytes


@pytest.mark.parametrize("kind", ["Llama", "Mixtral"])
def test_a_batch_is_sampled_in_bfloat16_without_the_cpu(kind, device):
    transformers = pytest.importorskip("transformers")
    sizes = {"vocab_size": 99, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2}
    config = getattr(transformers, f"{kind}Config")(**sizes, num_attention_heads=4, num_key_value_heads=2)
    torch.manual_seed(0)
    model = getattr(transformers, f"{kind}ForCausalLM")(config).eval().bfloat16()
    ids, options = torch.randint(3, 99, (8, 5)), {"do_sample": True, "top_k": 20, "top_p": 0.9, "min_new_tokens": 4}
    with autoshim.profile(max_cpu_calls=0):
        got = (
            copy.deepcopy(model)
            .to(device)
            .generate(ids.to(device), max_new_tokens=4, output_logits=True, return_dict_in_generate=True, **options)
        )
    want = model.float()(got.sequences.cpu()[:, :-1]).logits[:, 4:].detach()
    errors = (torch.stack(got.logits, 1).cpu() - want).norm(dim=2) / want.norm(dim=2)
    assert errors.median() < 2 * torch.finfo(torch.bfloat16).eps  # A tie between experts may go either way.


def test_a_generator_for_the_device_is_still_a_generator(device):
    assert isinstance(torch.Generator(device), torch.Generator)
    assert isinstance(torch.default_generator, torch.Generator)


@pytest.mark.skipif(not CAN_SAVE_KERNELS, reason="an older torch gives no way to hook `empty`")
def test_the_device_without_an_index_is_the_first(device):
    assert torch.rand(2, device=device.type).device == torch.ones(2).to(device.type).device == device


@pytest.mark.parametrize("kind", [torch.optim.Adam, torch.optim.AdamW, torch.optim.SGD, torch.optim.RMSprop])
def test_an_optimizer_steps_many_parameters_as_on_the_cpu(kind, device):
    def steps(*parameters):
        optimizer = kind(parameters, 0.01, weight_decay=0.1, foreach=True)
        for _ in range(3):
            for each in parameters:
                each.grad = each.detach() + 2
            optimizer.step()

    sizes = [(3, 2), (), (5000,), *[(4,)] * 40]
    assert_same_as_cpu(device, steps, *(rand(*size, seed=n) for n, size in enumerate(sizes)))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int64])
def test_a_list_that_holds_one_memory_twice_is_updated_in_turn(dtype, device):
    def update(x, y):
        torch._foreach_add_([x, x, y], [y, y, x], alpha=2)
        torch._foreach_mul_([x[:5], x[3:], y[:0]], 3)

    assert_same_as_cpu(device, update, rand(9, dtype=dtype), rand(9, dtype=dtype, seed=1))


def test_autograd_notices_a_list_being_updated(device):
    result = torch.ones(3, device=device, requires_grad=True).exp()
    with torch.no_grad():
        torch._foreach_mul_([result], 2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        result.sum().backward()


def test_a_group_norm_takes_channels_last(device):
    images = rand(2, 4, 5, 6).requires_grad_()
    assert_same_as_cpu(device, with_gradients(lambda x: F.group_norm(x.permute(0, 3, 1, 2), 3)), images)


def test_the_gradient_of_the_greatest_distance(device):
    points = (rand(30, 4, seed=seed).mul(7).requires_grad_() for seed in range(2))
    assert_same_as_cpu(device, with_gradients(lambda x, y: torch.cdist(x, y, torch.inf)), *points)


@pytest.mark.parametrize("policy", ["", WITHOUT_KERNELS], ids=["kernels", "no kernels"])
@pytest.mark.parametrize("read", [torch.Tensor.cpu, lambda x: x.sum().item(), lambda x: x.equal(x), torch.unique])
def test_an_index_out_of_range_raises_by_the_next_download(read, policy, device, enable):
    enable(policy)
    with pytest.raises(IndexError, match=r"out of (range|bounds)"):
        read(F.embedding(torch.tensor([1, 4], device=device), torch.ones(4, 2, device=device)))
    with pytest.raises(IndexError, match=r"out of (range|bounds)"):
        read(F.nll_loss(torch.ones(2, 3, device=device), torch.tensor([1, 3], device=device)))
    read(torch.ones(2, device=device))


def test_packed_weights_compute_as_on_the_cpu(device, enable):
    enable('stand_in = [{ dtype = "bfloat16", store = "packed" }]')
    x, weight = rand(2, 8, dtype=torch.bfloat16), rand(5, 8, dtype=torch.bfloat16, seed=1)
    assert weight.to(device).untyped_storage().nbytes() == weight.nbytes
    with autoshim.profile(max_cpu_calls=0):
        assert_same_as_cpu(device, lambda x, w, i: (F.linear(x, w), F.embedding(i, w)), x, weight, torch.tensor([4, 0]))


def test_a_users_rule_comes_before_a_kernel(device, enable):
    enable('rule = [{ op = "mul", when = { min_rank = 2 }, route = "cpu", reason = "Mine." }]')
    for shape, route in (((2, 3), "cpu"), ((6,), "kernel")):
        with autoshim.profile() as profile:
            assert_same_as_cpu(device, torch.mul, rand(*shape), rand(*shape, seed=1))
        assert routes(profile) == {"mul": route}


def test_a_llama_generates_the_cpus_tokens_without_the_host(device):
    transformers = pytest.importorskip("transformers")
    sizes = {"vocab_size": 99, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2}
    torch.manual_seed(0)
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes, num_attention_heads=4)).eval()

    @torch.no_grad()
    def generate(ids):
        cache, tokens = transformers.DynamicCache(), []
        model.to(ids.device)
        with autoshim.profile(max_cpu_calls=0) as profile:
            for _ in range(8):
                tokens.append(ids := model(ids, past_key_values=cache).logits[:, -1:].argmax(2))
        assert profile.report.bytes_to_host == 0
        return tokens

    assert_same_as_cpu(device, generate, torch.tensor([[5, 17, 3]]))


@pytest.mark.filterwarnings("error")  # The backend warns of each op that reaches its fallback.
def test_unfold_is_a_view(device):
    def add_to_windows(x):
        x[1].unfold(0, 2, 3).add_(1)
        return x.repeat(2, 1)

    assert_same_as_cpu(device, add_to_windows, rand(2, 8))


def test_a_small_filter_over_many_pixels_has_the_cpus_gradients(device):
    inputs = rand(4, 3, 30, 30), rand(8, 3, 5, 5, seed=1), rand(8)
    inputs = (each.mul(4).round().requires_grad_() for each in inputs)

    def gradients(*inputs):
        result = F.conv2d(*inputs, stride=2)
        return torch.autograd.grad(result, inputs, result.detach().sign())

    with autoshim.profile() as profile:
        assert_same_as_cpu(device, gradients, *inputs)
    assert routes(profile)["convolution_backward_overrideable"] == "kernel"


def test_explain_shows_a_kernel_unless_it_is_switched_off(tmp_path):
    (policy := tmp_path / "off.toml").write_text(WITHOUT_KERNELS, encoding="utf-8")
    command = "-m", "autoshim", "explain", "sin", "--device", "ocl"
    with_it, without = (python(*command, *more).stdout for more in ([], ["--policy", policy]))
    assert "OpenCL" in with_it and "OpenCL" not in without


def test_linear_is_one_kernel_only_while_nothing_watches_its_parts(device, enable):
    x, weight = rand(1, 3).to(device), rand(2, 3, seed=1).to(device)

    def taken(run):
        with autoshim.profile() as profile:
            run()
        return routes(profile)

    assert taken(lambda: F.linear(x, weight)) == {"linear": "kernel"}
    with FlopCounterMode(display=False) as counter:
        F.linear(x, weight)
    assert counter.get_total_flops() == 12
    with forward_ad.dual_level():
        tangent = forward_ad.unpack_dual(F.linear(forward_ad.make_dual(x, x * 2), weight)).tangent
        torch.testing.assert_close(tangent.cpu(), F.linear(x.cpu() * 2, weight.cpu()))
    assert_same_as_cpu(device, lambda x, w: F.linear(torch._neg_view(x), w), rand(1, 3), rand(2, 3))
    assert_same_as_cpu(device, torch.vmap(F.linear), rand(4, 1, 3), rand(4, 2, 3))
    assert_same_as_cpu(device, with_gradients(F.linear), rand(1, 3), rand(2, 3).requires_grad_())
    enable('rule = [{ op = "mm", route = "cpu", reason = "Mine." }]')
    assert taken(lambda: F.linear(x, weight)) == {"mm": "cpu"}


@pytest.fixture
def launches(monkeypatch):
    """A list that grows by one at each launch of a kernel that is planned from now on."""
    from autoshim.backends.dlprim.kernels.queue import Queue

    made, enqueuer = [], Queue.enqueuer

    def counting(*kernel):
        enqueue = enqueuer(*kernel)
        return lambda *arguments: (made.append(kernel), enqueue(*arguments))

    monkeypatch.setattr(Queue, "enqueuer", counting)
    return made


@pytest.mark.parametrize(("policy", "count"), [("", 3), ('rule = [{ op = "rsqrt", route = "rewrite" }]', None)])
def test_a_compiled_block_fuses_its_chains_and_gives_the_eager_result(policy, count, device, launches, enable):
    def block(x, scale, gate, up):
        wide = x.float()
        x = scale * (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-6)).to(x.dtype)
        return F.silu(F.linear(x, gate)) * F.linear(x, up)

    enable(policy)
    compiled = torch.compile(block)
    for seed in range(5):
        inputs = [rand(*shape, seed=seed).bfloat16().to(device) for shape in [(2, 32), (32,), (8, 32), (8, 32)]]
        launches.clear()
        got, made = compiled(*inputs), len(launches)
        torch.testing.assert_close(got.cpu(), block(*inputs).cpu())
    assert made == count or (count is None and made > 7)


def test_a_compiled_chain_is_not_moved_past_a_write(device):
    def function(x, y):
        before = (x + 1) * 2
        F.relu(x, True)
        y[0] = (x * 3).sin().sum(0, keepdim=True)[0]
        return before + y, (x - 1).float(), x.float().float()

    compiled = torch.compile(function)
    for seed in range(4):
        assert_same_as_cpu(device, lambda x, y: (function if x.is_cpu else compiled)(x, y), *rand(2, 3, 4, seed=seed))


def test_a_pretrained_model_in_its_own_dtype_gives_the_cpus_text(device):
    transformers, name = pytest.importorskip("transformers"), "HuggingFaceTB/SmolLM2-135M-Instruct"
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype="auto")
    question = [{"role": "user", "content": "What is the capital of France?"}]
    inputs = tokenizer.apply_chat_template(question, add_generation_prompt=True, return_dict=True, return_tensors="pt")

    def answer():
        ids = model.generate(**inputs.to(model.device), max_new_tokens=12, do_sample=False)
        return tokenizer.decode(ids[0, inputs["input_ids"].shape[1] :])

    want = answer()
    assert model.to(device).dtype == torch.bfloat16 and "Paris" in want
    with autoshim.profile(max_cpu_calls=0):
        assert answer() == want
        model.forward = torch.compile(model.forward)
        assert answer() == want


def test_the_ops_that_the_backend_has_above_autograd_are_traced(device):
    def function(x, weight):
        return F.linear(F.max_pool2d(x.relu(), 2), weight)

    compiled = torch.compile(function)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "autoshim: torch.compile")
        assert_same_as_cpu(device, lambda x, w: (function if x.is_cpu else compiled)(x, w), rand(2, 4, 4), rand(3, 2))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_a_16_bit_tensor_takes_a_cpu_scalar_of_its_own_dtype(dtype, device):
    scalar = torch.tensor(3, dtype=dtype)
    assert_same_as_cpu(device, lambda x: (x * scalar, scalar - x, x.clone().div_(scalar)), rand(4, dtype=dtype))
