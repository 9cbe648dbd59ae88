"""The overrides of a Hydra program, judged by lint and by the real Hydra."""

import hydra
import pytest
from hydra.errors import HydraException

from tests.support import write

PROGRAM = "import hydra\n@hydra.main(config_path='conf', config_name='base', version_base=None)\ndef main(c): pass"
CONFIGS = {
    "base": "defaults:\n- _self_\n- model: small\n- optim@train.optim: adam\n- experiment: null\n"
    "- optional local: own\nseed: 1\nname: null\ntrain:\n  steps: 5",
    "model/small": "defaults: [common]\nwidth: 1",
    "model/large": "defaults: [common]\nexperts: 8",
    "model/common": "depth: 2",
    "optim/adam": "rate: 1",
    "extra/log": "# @package train\nevery: 1",
    "extra/late": "# A comment.\n# @package train\nevery: 1",
    "experiment/big": "# @package _global_\ndefaults:\n- override /model: large\ntags: a",
}
OVERRIDES = """
    seed=2 | +seed=2 | ++seed=2 | +name=a | steps=1 | train.steps=1 | +steps=1 | model.depth=1 | model.experts=1
    model=large model.experts=1 | model=large model.width=1 | model=huge | train.optim.rate=1 | optim.rate=1
    +train.optim.rate=1 | experiment=big model.experts=1 tags=b | experiment=big model.width=1 | tags=b
    experiment=big model=small model.width=1 | +extra=log train.every=2 | train.every=2 | +a.b=1 a.b=2
    +extra=late train.every=2 | +extra=late extra.every=2
""".strip()


@pytest.fixture(autouse=True)
def files(project):
    write(project / "src/fit.py", PROGRAM)
    for name, text in CONFIGS.items():
        write(project / f"src/conf/{name}.yaml", text)


@pytest.mark.parametrize("overrides", [one.strip() for one in OVERRIDES.replace("\n", "|").split("|")])
def test_lint_agrees_with_the_real_hydra(project, problems, overrides):
    expected = []
    with hydra.initialize_config_dir(str(project / "src/conf"), version_base=None):
        try:
            hydra.compose("base", overrides.split())
        except HydraException:
            expected = ["warning bad-arguments"]
    assert problems(f"python src/fit.py {overrides}") == expected


@pytest.mark.parametrize(
    ("wrong", "right"),
    [
        ("--config-path src/conf", "--config-path conf"),
        ("-cp src/conf", "-cp conf"),
        ("-cn bsae", "-cn base"),
        ("-cn=base steps=1", "-cn=base train.steps=1"),
        ("--experiment=big", "experiment=big"),
    ],
)
def test_hydras_own_options(problems, wrong, right):
    assert problems(f"python src/fit.py {wrong}") == ["warning bad-arguments"]
    assert problems(f"python src/fit.py {right}") == []
