"""The options that have no meaning together, and those that have none alone. All other choices combine."""

from collections.abc import Collection

from ..errors import InputError
from ..settings import Settings, flag_of

_SESSION = ("deployed", "provider", "provider_options", "opt_level")
_STEPS = ("state", "decode")
_EMULATED_KERNELS = ("accumulate", "target")

# Each name is that of a setting, or of an action: what is asked for besides the report.
_NEVER_TOGETHER: tuple[tuple[Collection[str], Collection[str], str], ...] = (
    (_SESSION, ["against"], "each says who computes"),
    (_SESSION, _EMULATED_KERNELS, "a session has kernels of its own"),
    (["against"], ["reference"], "another implementation is compared with MODEL, so pass the original as that"),
    (["against"], ["truth"], "both are outputs from elsewhere, with nothing of ours to test"),
    (["against"], ["scheduler"], "another implementation runs here, not on a cluster"),
    (["against"], ["save_tensors"], "its tensors are in its own recording"),
    (["against"], ["fix"], "a written model runs in onnxruntime, not in another implementation"),
    (["truth"], ["strict"], "the library shows no inner tensors"),
    (["truth"], ["quantize"], "a quantised model is verified against its original"),
    (["truth"], ["fix_in_steps"], "a model in steps is verified against float64"),
    (["decode"], ["state", "steps"], "decoding finds the cache and counts the steps itself"),
    (_STEPS, ["group"], "steps are judged one by one"),
    (_STEPS, ["scheduler"], "each step waits for the one before it"),
    (_STEPS, ["save_symptoms"], "a step fails only after those before it, so no rows can be saved"),
    (["reference"], ["rewrite"], "a rewrite changes the original, so pass that as MODEL"),
)
_ACTIONS = {"fix": "`fix`", "quantize": "`fix` for integers", "fix_in_steps": "`fix` in steps"}
_NEVER_WITHOUT = (
    ("prompt", "decode", "is for generating. Add --decode N, for N tokens"),
    ("only", "save_tensors", "chooses what --save-tensors saves. Add --save-tensors FILE.npz"),
)


def refuse_the_meaningless(settings: Settings, **actions: object) -> None:
    given = {name for name, value in settings.changed().items() if value} | {n for n, x in actions.items() if x}
    if settings.truth is not None:
        given.add("truth")
    for ones, others, why in _NEVER_TOGETHER:
        if (one := given.intersection(ones)) and (other := given.intersection(others)):
            raise InputError(f"{_word(min(one))} does not work with {_word(min(other))}: {why}. Leave one out.")
    for name, needed, text in _NEVER_WITHOUT:
        if name in given and needed not in given:
            raise InputError(f"{flag_of(name)} {text}.")


def _word(name: str) -> str:
    return _ACTIONS.get(name) or flag_of(name)
