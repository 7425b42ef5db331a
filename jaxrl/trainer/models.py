"""Every model of a job, by its role."""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

from jaxrl.config import Config, LoraConfig, ModelConfig
from jaxrl.config.data import is_template_file
from jaxrl.config.rewards import AdapterReward, ModelReward
from jaxrl.config.roles import POLICY, REFERENCE
from jaxrl.data.chat.fixed_templates import FIXED_TEMPLATES
from jaxrl.data.chat.tokenizer import Tokenizer
from jaxrl.data.images.processors import within_pixels
from jaxrl.engine.machine import choose_backend
from jaxrl.engine.memory import GIB
from jaxrl.engine.roles import RoleSpecs
from jaxrl.engine.setup import Setup, Task
from jaxrl.errors import InputError, log
from jaxrl.formats.huggingface import is_critic
from jaxrl.formats.names import LANGUAGE, PROJECTOR, SCORE, VISION_ENCODER, component_of
from jaxrl.formats.peft import Adapter
from jaxrl.formats.prequantised import equivalent_quantization, method_of
from jaxrl.formats.quantised import BLOCK
from jaxrl.models.hub import folder_of, split_revision
from jaxrl.models.model import Model, ModelFiles
from jaxrl.trainer import saved_models as saved


def find_models(
    config: Config,
    task: Task = "train",
    meta: bool = False,
    reads_weights: bool = True,
    keeps_tied: bool = False,
    as_first_release: bool = False,
) -> Setup:
    """Opens a job's models. In the result's config, revisions are commits and an adapter is apart from its base.

    Without `reads_weights` none are fetched, and the models serve to encode rows but not to build an engine.
    `keeps_tied` is for a run that goes on, and that did not untie its head when it started.
    `as_first_release` is for one that the first release started.
    """
    if task == "train" and not config.rollout.temperature:
        raise InputError(
            "rollout.temperature: at 0 a prompt always gets the same completion, so there is nothing to learn from. "
            "Use a positive one. `jaxrl generate` decodes greedily at 0."
        )
    if task == "train" and not config.data.train and not config.train.steps:
        raise InputError("train.steps is required, since a job without data.train has no epochs.")
    if task != "train":  # a run may be using the server, whose weights must then be left alone
        config = config.model_copy(update={"rollout": config.rollout.without_server()})
    open_model = partial(saved.open_model, meta=meta, as_first_release=as_first_release)
    models: dict[str, Model] = {}
    bases: dict[tuple[Path, str | None, bool], ModelFiles] = {}

    def sharing_its_base(model: Model, quantization: str | None = config.model.quantization) -> Model:
        base = _quantised(model.base, quantization) if quantization else model.base
        base = bases.setdefault((model.base.folder.resolve(), quantization, base.as_first_release), base)
        is_fixed = config.data.chat_template in FIXED_TEMPLATES
        is_blind = base.why_unsupported and not base.vision
        settings = {} if is_blind else within_pixels(model, config.data.max_image_pixels, is_fixed)
        return replace(model, base=base, image_settings=settings)

    if task != "score":
        settings, policy = _policy(config.model, config.algorithm.trains_reward_model, open_model)
        if policy.base.as_first_release:  # so are the models that it is compared with
            open_model = partial(open_model, as_first_release=True)
        models[POLICY], config = sharing_its_base(policy), config.model_copy(update={"model": settings})

    if task in ("train", "evaluate") and config.model.reference:
        settings, reference = _reference(config.model, open_model)
        models[REFERENCE], config = sharing_its_base(reference), config.model_copy(update={"model": settings})

    rewards = list(config.rewards)
    for index, reward in enumerate(rewards):
        role = f"rewards.{index}"
        if isinstance(reward, ModelReward):
            named_base = open_model(f"{role}.base", reward.base).base if reward.base else None
            scorer = _as_scorer(open_model(f"{role}.model", reward.model, reward.revision, named_base))
            models[role] = sharing_its_base(scorer, reward.quantization)
            rewards[index] = reward.model_copy(update={"revision": models[role].revision})
        elif isinstance(reward, AdapterReward):
            base = models[POLICY].base if POLICY in models else open_model("model.path", config.model.path).base
            models[role] = sharing_its_base(_as_scorer(open_model(f"{role}.adapter", reward.adapter, base=base)))

    if task == "score" and is_template_file(config.data.chat_template):  # there is no policy that it could be for
        models = {role: replace(x, chat_template=config.data.chat_template) for role, x in models.items()}

    roles = config.algorithm.roles
    for role, (head, is_trained, source, _, quantization) in roles.items():
        if source and not (is_trained and task == "evaluate"):
            name, revision = split_revision(getattr(config.algorithm, source))
            model = open_model(f"algorithm.{source}", name, revision, writes_text=head == "tokens")
            if head != "tokens" and not _as_scorer(model).head and len(model.base.labels) != 1:
                raise InputError(f"{model} has several labels. A {role} starts from a reward model with one.")
            model = _as_language_model(model) if head == "tokens" else model
            models[role] = sharing_its_base(model, config.model.quantization if is_trained else quantization)
            if model.revision:
                algorithm = config.algorithm.model_copy(update={source: f"{name}@{model.revision}"})
                config = config.model_copy(update={"algorithm": algorithm})
    declared = {role: model for role, model in models.items() if role in roles}
    for role, model in declared.items():
        method = method_of(model.base, model.base.config)
        if method and task == "train" and roles[role].is_trained and not config.model.lora:
            raise InputError(
                f"{model.base} is stored in {method.name}, and a quantised base stays frozen. Set model.lora, or write "
                f"plain weights first: `jaxrl convert to-hf {model.base.name} OUTPUT`."
            )
    if choose_backend(config.backend, config.device) != "torch":
        for reason in filter(None, (model.base.why_listed for model in declared.values())):
            raise InputError(f"{reason} JAX cannot run it. With backend=torch or auto, it runs through transformers.")
    if reads_weights and not meta:
        writers = [model for role, model in declared.items() if roles[role].head == "tokens"]
        tied = {id(x.base) for x in writers if x.was_trained_tied or (keeps_tied and x is models[POLICY])}
        distinct = {id(model.base): model.base for model in writers}
        stored = {key: base.with_head_as_stored(was_trained_tied=key in tied) for key, base in distinct.items()}
        models = {role: replace(x, base=stored.get(id(x.base), x.base)) for role, x in models.items()}
    if not config.model.lora:
        # A meta model has no values to merge.
        merged = partial(replace, adapter=None) if meta else saved.merged
        models |= {role: merged(models[role]) for role in declared}
    foreign = {
        role: model
        for role, model in models.items()
        if role not in roles and (not _is_native(model) or _stays_as_stored(model.base, declared.values()))
    }
    native = {role: saved.for_engines(model, meta) for role, model in models.items() if role not in foreign}
    return Setup(
        config.model_copy(update={"rewards": rewards}),
        task,
        native,
        foreign,
        keeps_tied=keeps_tied,
        as_first_release=as_first_release,
    )


def log_fallbacks(setup: Setup) -> None:
    """Names each model that runs through transformers in place of the engine's decoder, and why."""
    for base in {id(model.base): model.base for model in setup.models.values()}.values():
        if base.why_listed:
            cost = "with padded rows, which takes more time and memory"
            log.info(f"{base.why_listed} It runs through transformers on the torch engine, {cost}.")
    for model in setup.foreign.values():
        reason = model.base.why_unsupported or f"{model} has several labels."
        if _is_native(model):
            reason = f"{model} is quantised by a library that is installed, and its own quantization is not set."
        log.info(f"{reason} It runs through transformers and not the engine, whole on one device.")
    for line in describe_dequantised(setup):
        log.info(line)


def describe_dequantised(setup: Setup) -> Iterator[str]:
    """A line on how the engine holds each base whose files are quantised."""
    for base in {id(model.base): model.base for model in setup.models.values()}.values():
        if not (method := method_of(base, base.config)):
            continue
        kind, equivalent = base.quantization, equivalent_quantization(base.config)
        if kind and kind == equivalent:
            held = f"It is held in {kind} with the same codes. Any projection that its files left plain is rounded too."
        elif kind:
            held = f"It is dequantised as it loads, and then rounded a second time, to {kind}."
        else:
            size = 2 * sum(map(math.prod, base.architecture.tensor_shapes(("tokens",)).values())) / GIB
            held = f"It is dequantised as it loads, and held in model.dtype: {size:.1f} GiB in bfloat16."
            if equivalent and not base.why_unsupported:
                held += f" To hold it as small as its files, set its quantization to {equivalent}."
        yield f"{base} is stored in {method.name}. {held}"


def describe_reference(settings: ModelConfig, specs: RoleSpecs) -> str:
    """A line on a reference other than the policy's start."""
    name = " on ".join(filter(None, (settings.reference_adapter, settings.reference)))
    is_shared = specs.keys(REFERENCE, LANGUAGE)[0] == specs.keys(POLICY, LANGUAGE)[0]
    held = "shares the policy's base" if is_shared else "has weights of its own"
    return f"The reference is {name}, which {held}."


def check_inputs(setup: Setup, tokenizer: Tokenizer) -> None:
    """Refuses a reference, a critic or a teacher that cannot read the policy's tokens and images."""
    for role, model in setup.other_starts.items():
        _require_same_inputs(role, model, setup.policy, tokenizer)


def check_weights(setup: Setup) -> None:
    """Fetches the weights, and refuses files whose tensors do not fit their config, from their headers."""
    for model in setup.models.values():
        model.base.require_fit()
    if setup.task == "train":
        saved.log_export_limits(setup.policy, setup.config.algorithm.trains_reward_model)


def _require_same_inputs(role: str, model: Model, policy: Model, tokenizer: Tokenizer) -> None:
    own = Tokenizer(model)
    if differing := own.inner.get_vocab().items() ^ tokenizer.inner.get_vocab().items():
        token, number = min(differing, key=lambda entry: entry[::-1])
        raise InputError(
            f"{model} has another vocabulary than the policy, whose tokens a {role} reads: only one of them has "
            f"{token!r} as id {number}. Choose a model with the policy's tokenizer."
        )
    if own.size < tokenizer.size:
        raise InputError(f"{model} embeds {own.size} of the policy's {tokenizer.size} ids, and a {role} reads all.")
    sizes = [(x.family, x.patch, x.merge, x.tile) if (x := one.base.vision) else None for one in (model, policy)]
    if policy.base.vision and sizes[0] != sizes[1]:
        raise InputError(f"{model} sees images in another way than the policy, whose images a {role} reads.")


def _policy(
    settings: ModelConfig, is_reward_model: bool, open_model: Callable[..., Model]
) -> tuple[ModelConfig, Model]:
    model = open_model("model.path", settings.path, settings.revision)
    base, resolved = replace(model.base, key="model.path"), dict[str, object]()
    if model.adapter:
        if settings.adapter:
            raise InputError(f"{model} is an adapter, and so is model.adapter. Merge the first: `jaxrl convert to-hf`.")
        # model.revision goes to the base, so the adapter's own goes into its name.
        adapter = f"{settings.path}@{model.revision}" if settings.revision and model.revision else settings.path
        settings = settings.model_copy(update={"adapter": adapter})
    if settings.adapter:
        model = open_model("model.adapter", settings.adapter, base=base)
    if continued := model.adapter if settings.lora and not saved.why_merged(model) else None:
        lora = continued.lora
        targets = [target for target in lora.targets if component_of(target) == LANGUAGE] or list(lora.targets)
        resolved["lora"] = LoraConfig(rank=lora.rank, alpha=lora.alpha, targets=targets)
    for key, component in (("vision_tower", VISION_ENCODER), ("projector", PROJECTOR)):
        resolved[key] = _training_of(key, component, settings, continued, model.base)

    resolved |= {"path": base.name, "revision": base.revision}
    model = replace(model, has_value_head=False) if is_reward_model else _as_language_model(model)
    return settings.model_copy(update=resolved), model


def _reference(settings: ModelConfig, open_model: Callable[..., Model]) -> tuple[ModelConfig, Model]:
    assert settings.reference
    model = open_model("model.reference", settings.reference, settings.reference_revision)
    settings = settings.model_copy(update={"reference_revision": model.revision})
    if adapter := settings.reference_adapter:
        if model.adapter:
            raise InputError(f"{model} is an adapter, and so is model.reference_adapter. Name a whole model first.")
        model = open_model("model.reference_adapter", adapter, base=model.base)
    return settings, replace(_as_language_model(model), key="model.reference")


def _training_of(key: str, component: str, settings: ModelConfig, adapter: Adapter | None, base: ModelFiles) -> str:
    """How a vision component is trained. An adapter goes on training all that it holds, since its export must too."""
    asked, held = getattr(settings, key), None
    if adapter and any(component_of(name) == component for name in adapter.tensors):
        held = "full" if component in adapter.whole_components else "lora"
    if held and asked not in ("auto", held):
        raise InputError(f"model.{key} is {asked}, but the adapter trained it as {held}. Set it to auto.")
    if asked in ("lora", "full") and base.why_listed:
        raise InputError(f"model.{key} is {asked}, but {base} runs through transformers: only its decoder is trained.")
    if asked in ("lora", "full") and not base.vision:
        raise InputError(f"model.{key} is {asked}, but {base} has no vision encoder that jaxrl knows.")
    if asked == "lora" and not base.architecture.targets(component):
        raise InputError(f"model.{key} is lora, but that of {base} has no linear layer to adapt. Set it to full.")
    return held or ("frozen" if asked == "auto" else asked)


def _quantised(base: ModelFiles, kind: str) -> ModelFiles:
    if base.why_unsupported or (base.is_classifier and len(base.labels) != 1):
        raise InputError(f"{base} runs through transformers as it is, and cannot be quantised. Remove quantization.")
    for path, (*_, inputs) in base.architecture.linears.items():
        if component_of(path) == LANGUAGE and inputs % BLOCK:
            raise InputError(f"{base} cannot be quantised: its {path} has {inputs} inputs, no multiple of {BLOCK}.")
    return replace(base, quantization=kind)


def _as_language_model(model: Model) -> Model:
    """Returns `model` without LLaMA-Factory's value head, which is PPO's critic, and refuses a reward model."""
    model = replace(model, head={}, has_value_head=False) if model.has_value_head else model
    if model.has_head:
        raise InputError(f"{model} is a reward model, which writes no text. It belongs under rewards.")
    return model


def _as_scorer(model: Model) -> Model:
    """Returns `model`, and refuses one that cannot give a score."""
    if not model.has_head:
        kind = "an adapter" if model.adapter else f"a {(model.base.config.get('architectures') or ['model'])[0]}"
        raise InputError(
            f"{model} is {kind} with no trained score head. A reward model is a sequence classifier, "
            f"an adapter that holds {SCORE}, or a folder with LLaMA-Factory's value_head file."
        )
    if model.head and len(model.head[SCORE]) != 1:
        raise InputError(f"{model} has a head of {len(model.head[SCORE])} labels. Merge it into its base with PEFT.")
    if model.has_value_head and model.key.startswith("rewards") and is_critic(folder_of(model.key, model.name)):
        log.warning(f"{model} looks like the output of LLaMA-Factory's PPO, whose value head is its critic.")
    return model


def _is_native(model: Model) -> bool:
    """Whether the engines compute it themselves."""
    return not model.base.why_unsupported and (bool(model.head) or len(model.base.labels) == 1)


def _stays_as_stored(base: ModelFiles, others: Iterable[Model]) -> bool:
    """Whether a reward model's base is left to the library that quantised it, which holds it in less memory."""
    method, is_shared = method_of(base, base.config), any(base.folder == other.base.folder for other in others)
    return bool(method and method.has_library and not base.quantization and not is_shared)
