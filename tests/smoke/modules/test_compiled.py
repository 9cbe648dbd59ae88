"""A compiled module that ends the process as it loads, as one built with AddressSanitizer does."""

import sysconfig

from tests.fakes import compile_library


def test_it_is_a_fault_even_outside_the_main_modules(env):
    source = "void _exit(int); __attribute__((constructor)) void refuse() { _exit(1); }"
    library = compile_library(env.prefix / "mask.so", source).read_bytes()
    files = {"coco/__init__.py": "", "coco/tools2.py": "import coco._mask", "coco/quits.py": "import os\nos._exit(1)"}
    env.pip("coco", "1", files={**files, f"coco/_mask{sysconfig.get_config_var('EXT_SUFFIX')}": library})
    (finding,) = env.imports().findings
    assert finding["message"].startswith("import coco.tools2 fails")
