"""Plans a run: fills in what its config leaves open, and sizes every arm without allocating its weights."""

import logging
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import cache, cached_property, partial
from itertools import chain, count
from pathlib import Path

from hchunk.config import ArmConfig, Config, RunConfig, TokenizerConfig
from hchunk.config.arm import MATCH
from hchunk.config.layout import MAX_BLOCKS
from hchunk.config.run import MAX_ARMS
from hchunk.data.cache import fingerprint
from hchunk.data.corpus.corpus import Corpus, alphabet, read_corpus, with_own_splits
from hchunk.data.corpus.token_ids import trained_tokenizer
from hchunk.data.sources.find import anchored
from hchunk.errors import HchunkError, naming
from hchunk.evaluation.fairness import (
    PARAMETER_TOLERANCE,
    ArmTraining,
    corpus_causes,
    has_rival,
    kind_of,
    rival_of,
    rival_tokenizer,
    training_causes,
)
from hchunk.evaluation.warnings import about_tokenizer_source, about_unused_keys
from hchunk.model.chunkers import config_keys, needs_rate
from hchunk.model.language_model import LanguageModel
from hchunk.model.plugins.checks import check_plugins
from hchunk.model.plugins.parts import plugins_of, with_options
from hchunk.model.sequences import pack
from hchunk.model.storage.transfer import resolve_start
from hchunk.runs.characters import with_alphabet, with_comparable_chunkers
from hchunk.runs.controls import are_alike, controls_of, hnets_of
from hchunk.runs.identity import Identity
from hchunk.runs.stored.text import earlier_texts
from hchunk.tokenizers import Codec, Ids, Subwords
from hchunk.tokenizers.dropout import Dropout
from hchunk.tokenizers.making import about_cut, about_repairs, admitted, anchored_source
from hchunk.training.arm import ArmPlan

log = logging.getLogger("hchunk")

OUTPUT_ROWS = 2500  # of an output table, in a run with no token arm to size it by
MAX_CACHED_SAMPLES = 16
_samples: dict[str, list[Ids]] = {}  # least recently used first


@dataclass(frozen=True)
class Plan:
    config: Config  # with nothing left open
    corpus: Corpus
    arms: dict[str, ArmPlan]
    warnings: list[str]

    @property
    def identity(self) -> Identity:
        return Identity(self.config, self.corpus.hash)

    @cached_property
    def withheld(self) -> list[str]:
        """The causes, known before the first step, for which the run will give no verdict."""
        run, trainings = self.config, {}
        for name, arm in self.arms.items():
            steps, epochs = arm.length
            trainings[name] = ArmTraining(
                arm=arm.model.arm,
                parameters=arm.model.sizes().parameters,
                budget=run.flops,
                flops=run.flops,
                steps=steps,
                epochs=epochs,
                context=run.context,
                train_hash=self.corpus.train.hash,
                data=run.data,
            )
        return [*corpus_causes(self.corpus, run.arms.values()), *training_causes(trainings)]

    @cached_property
    def rival(self) -> dict[str, ArmConfig]:
        """The rival arm by its name, or nothing. It is trained unless every byte model ends clearly behind."""
        kinds = {name: kind_of(arm.tokenizer) for name, arm in self.config.arms.items() if arm.tokenizer}
        byte_values = alphabet(self.corpus.sample)
        if not (self.config.rival and 0 < len(kinds) < len(self.arms)) or has_rival(kinds.values(), byte_values):
            return {}
        first = self.arms[next(iter(kinds))].model
        # A token arm that starts from a trained model would have a head start over the rival.
        if first.arm.start_from:
            return {}
        rival = _with_rows(rival_of(first.arm, first.bpe.vocab_size, byte_values), MATCH)
        return {_free_name(self.arms, rival_tokenizer(byte_values).kind): rival}

    def with_rival(self, leave_out: Path) -> "Plan":
        plan = make_plan(self.config.model_copy(update={"arms": self.config.arms | self.rival}), leave_out)
        return replace(plan, warnings=[*self.warnings])


def make_plan(config: Config, leave_out: Path | None = None) -> Plan:
    """Read the corpus, train the tokenizers, and size the arms. Files in `leave_out` are never read as text."""
    # A missing plug-in is reported before the slow part.
    given = {name: with_options(arm, f"arms.{name}.") for name, arm in config.arms.items()}
    given = with_comparable_chunkers(given)
    hnets = hnets_of(given) if config.controls else []
    log.info("Reading the corpus")
    data = with_own_splits(config.data, leave_out)
    earlier = [text for arm in given.values() for text in earlier_texts(arm) or ()]
    corpus = read_corpus(data, config.context, leave_out, earlier)
    run = config.model_copy(update={"data": anchored(data), "controls": False})
    sizer = _Sizer(run, corpus)
    tokenizers, baseline = _tokenizers(given, corpus)
    rate = round(sum(map(len, corpus.sample)) / sum(map(len, sizer.encode(baseline))), 3)
    vocab_size = next((tokenizer.vocab_size for tokenizer in tokenizers.values()), None)

    arms: dict[str, ArmPlan] = {}
    warnings = list(corpus.warnings)
    for name, arm in given.items():
        warnings += about_unused_keys(name, arm)
        bpe, arm = tokenizers.get(name, baseline), _with_rate(name, arm, rate)
        with naming(f"arms.{name}"):
            arm, units = with_alphabet(arm, corpus, vocab_size or baseline.vocab_size)
        _check_max_length(name, arm)
        if arm.output_rows is None:
            arm = arm.model_copy(update={"output_rows": vocab_size or OUTPUT_ROWS})
        if arm.tokenizer:
            warnings += [
                f"{name}: {text}" for about in (about_repairs, about_cut) for text in about(arm.tokenizer, bpe)
            ]
        arm = arm.model_copy(update={"tokenizer": arm.tokenizer and anchored_source(arm.tokenizer)})
        arm = _with_rows(arm, arm.ngram_rows or 1)  # The depth comes before the rows, since a table costs no FLOPs.
        if plugins_of(arm):
            with naming(f"arms.{name}"):
                model = LanguageModel.build(_at_depth(arm, 1), bpe, run.context, "meta", units)
                warnings += [f"{name}: {text}" for text in check_plugins(model.network, sizer.encode(model.tokenizer))]
        if arm.layout.open:
            arm = sizer.matched(name, arm, bpe, units, next(iter(arms.values())).flops_per_byte)
        with naming(f"arms.{name}.start_from"):
            arm = resolve_start(arm)
        arms[name] = sizer.sized(name, arm, bpe, units)
    arms |= _with_matched_tables(arms, [name for name, arm in given.items() if arm.ngram_rows == MATCH])
    for name in hnets:
        controls, left_out = _controls(name, arms, sizer)
        arms, warnings = arms | controls, warnings + left_out
    for name, sized in arms.items():
        if run.flops < (step := sized.flops_per_byte * sized.batch_bytes):
            raise HchunkError(
                f"flops: the budget of {run.flops:.3g} is too small for one step of {name}, which takes {step:.3g}. "
                "Raise flops, or lower training.batch_size."
            )
    resolved = run.model_copy(update={"arms": {name: arm.model.arm for name, arm in arms.items()}})
    warnings += [*_about_parameters(arms, config.parameters), *about_starts(resolved.arms)]
    warnings += (warning for name, arm in resolved.arms.items() for warning in about_tokenizer_source(name, arm))
    plan = Plan(resolved, corpus, arms, warnings)
    # A run with no verdict trains no rival either, so its baseline would be the weaker for the controls.
    if hnets and plan.withheld and not replace(plan, arms={name: arms[name] for name in given}).withheld:
        raise HchunkError(f"controls: they would cost the run its verdict. {plan.withheld[0]}")
    return plan


def _controls(name: str, arms: dict[str, ArmPlan], sizer: "_Sizer") -> tuple[dict[str, ArmPlan], list[str]]:
    """Return the controls of the H-Net `name` that `arms` lacks, and a warning for each one that is left out."""
    hnet, codecs = arms[name], (arms[name].model.bpe, arms[name].model.alphabet)
    added: dict[str, ArmPlan] = {}
    warnings = []
    for kind, arm in controls_of(
        hnet.model.arm, lambda arm: sizer.sized(name, arm, *codecs).bytes_per_unit, hnet.run.context
    ):
        if isinstance(arm, str):
            warnings.append(f"{name} gets no {kind} control, since {arm}.")
        elif not any(are_alike(arm, other.model.arm) for other in arms.values()):
            own = _free_name(arms, kind, f"{name[:50]}-{kind}")
            added[own] = sizer.sized(own, arm, *codecs)
    if len(arms) + len(added) > MAX_ARMS:
        raise HchunkError(f"controls: with them, the run is over the limit of {MAX_ARMS} arms.")
    # A control's table takes the parameters that the router had.
    return added | _with_matched_tables({name: hnet} | added, list(added)), warnings


def _free_name(taken: Iterable[str], *wanted: str) -> str:
    """Return the first of the `wanted` names that no arm has, or else the last one with a number."""
    names, used = chain(wanted, (f"{wanted[-1]}-{number}" for number in count(2))), set(map(str.lower, taken))
    return next(name for name in names if name.lower() not in used)


def _about_parameters(arms: dict[str, ArmPlan], wanted: int | None) -> list[str]:
    """Warn of each arm that is far from the config's `parameters`."""
    counts = {name: arm.model.sizes().parameters for name, arm in arms.items()} if wanted else {}
    return [
        f"{name} has {count:,} parameters, and not the {wanted:,} that were asked for. The table of sizes assumes the "
        "arms of auto, with a full vocabulary. Scale parameters to make up for it."
        for name, count in counts.items()
        if wanted and abs(count / wanted - 1) > PARAMETER_TOLERANCE
    ]


def about_starts(arms: dict[str, ArmConfig]) -> list[str]:
    """Warn of each arm that starts from a model whose training text cannot be read."""
    return [
        f"{name}: the model that it starts from had a training text that was not searched for held-out text."
        for name, arm in arms.items()
        if earlier_texts(arm) is None
    ]


def _tokenizers(arms: dict[str, ArmConfig], corpus: Corpus) -> tuple[dict[str, Subwords], Subwords]:
    """Return each token arm's tokenizer, and the baseline: the one that byte models take their target rate from."""
    tokenizers, subwords = {}, []
    for name, arm in arms.items():
        if arm.tokenizer:
            with naming(f"arms.{name}.tokenizer"):
                tokenizers[name] = admitted(trained_tokenizer(arm.tokenizer, corpus.train, corpus.cache), arm.tokenizer)
            # A list of words or characters is no guide to how long a chunk should be.
            if arm.tokenizer.kind not in ("word", "char", "kmer"):
                subwords.append(tokenizers[name])
    return tokenizers, subwords[0] if subwords else trained_tokenizer(TokenizerConfig(), corpus.train, corpus.cache)


def _with_rate(name: str, arm: ArmConfig, bytes_per_token: float) -> ArmConfig:
    """Set the chunker's `bytes_per_chunk`, which by default is the baseline tokenizer's bytes per token."""
    if not (chunker := arm.chunker):
        return arm
    if needs_rate(arm) and bytes_per_token <= 1:
        raise HchunkError(f"arms.{name}: the BPE merges nothing, so set chunker.bytes_per_chunk yourself.")
    rate = (chunker.bytes_per_chunk or bytes_per_token) if "bytes_per_chunk" in config_keys(arm) else None
    return arm.model_copy(update={"chunker": chunker.model_copy(update={"bytes_per_chunk": rate})})


def _check_max_length(name: str, arm: ArmConfig) -> None:
    if arm.chunker and (cap := arm.chunker.max_length) and cap < arm.stage_rate:
        raise HchunkError(
            f"arms.{name}.chunker.max_length: chunks of at most {cap} positions cannot average {arm.stage_rate:.3g}. "
            "Raise it, or lower bytes_per_chunk."
        )


def _at_depth(arm: ArmConfig, depth: int) -> ArmConfig:
    return arm.model_copy(update={"layout": arm.layout.at_depth(depth)})


def _with_rows(arm: ArmConfig, rows: int) -> ArmConfig:
    return arm.model_copy(update={"ngram_rows": rows})


def _with_matched_tables(arms: dict[str, ArmPlan], names: list[str]) -> dict[str, ArmPlan]:
    """Size the tables of the named arms, so that each comes as close as it can to the first arm's parameters.

    If the first arm's own table is open too, the target is the least that leaves every arm a useful table. That is a
    row for each token of a token arm's vocabulary, or with no token arm, a table as large as the rest of the model.
    """

    def built(arm: ArmPlan, rows: int) -> LanguageModel:
        return arm.model.rebuilt("meta", _with_rows(arm.model.arm, rows))

    def parameters(arm: ArmPlan, rows: int) -> int:
        return built(arm, rows).sizes().parameters

    def least(arm: ArmPlan) -> int:
        if arm.name not in open_arms:
            return arm.model.sizes().parameters
        tokens = next((one for one in (arm, *arms.values()) if one.model.arm.tokenizer), None)
        return parameters(arm, tokens.model.bpe.vocab_size) if tokens else 2 * parameters(arm, 1)

    open_arms, first = [name for name in names if arms[name].model.arm.ngrams], next(iter(arms.values()))
    target = max(map(least, arms.values())) if first.name in open_arms else first.model.sizes().parameters
    matched = {}
    for arm in map(arms.__getitem__, open_arms):
        one, two = parameters(arm, 1), parameters(arm, 2)
        matched[arm.name] = replace(arm, model=built(arm, max(1, 1 + round((target - one) / (two - one)))))
    return matched


def _encoded_sample(corpus: Corpus, tokenizer: Codec) -> list[Ids]:
    """Tokenize the corpus's sample. This is most of a plan's time, so a sweep's points share a few cached ones."""
    key = fingerprint([corpus.train.identity, tokenizer.identity])
    _samples[key] = _samples.pop(key) if key in _samples else tokenizer.encode(corpus.sample)
    if len(_samples) > MAX_CACHED_SAMPLES:
        del _samples[next(iter(_samples))]
    return _samples[key]


class _Sizer:
    """Counts an arm's FLOPs on a sample of the training windows."""

    def __init__(self, run: RunConfig, corpus: Corpus) -> None:
        self.run, self.corpus = run, corpus
        self.encode: Callable[[Codec], list[Ids]] = cache(partial(_encoded_sample, corpus))

    def sized(self, name: str, arm: ArmConfig, bpe: Subwords, units: Codec) -> ArmPlan:
        model = LanguageModel.build(arm, bpe, self.run.context, "meta", units)
        size, dropout = sum(map(len, self.corpus.sample)), arm.tokenizer and arm.tokenizer.dropout
        ids = Dropout(bpe, dropout).encode(self.corpus.sample, 0, 0) if dropout else self.encode(model.tokenizer)
        levels = model.network.expected_levels(pack(ids))
        flops = model.network.training_flops(levels)
        return ArmPlan(name, model, self.run, self.corpus, flops / size, size / int(levels[-1].sum()))

    def matched(self, name: str, arm: ArmConfig, bpe: Subwords, units: Codec, target: float) -> ArmConfig:
        """Replace the layout's `*` with the depth that comes closest to `target` FLOPs per byte."""
        one, two = (self.sized(name, _at_depth(arm, depth), bpe, units).flops_per_byte for depth in (1, 2))
        if (block := two - one) <= 0:
            raise HchunkError(f"arms.{name}.layout: the block before * states no FLOPs, so give it a count.")
        if (outer := one - block) > target:
            raise HchunkError(
                f"arms.{name}.layout: {arm.layout} cannot match the first arm's {target:.3g} FLOPs per byte: the "
                f"outer blocks alone cost {outer:.3g}. Make them fewer or narrower, or the first arm larger."
            )
        matched = _at_depth(arm, max(1, round((target - outer) / block)))
        if matched.layout.depth > MAX_BLOCKS:
            raise HchunkError(
                f"arms.{name}.layout: matching the first arm takes over {MAX_BLOCKS} blocks. Raise its width."
            )
        return matched
