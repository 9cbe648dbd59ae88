"""The check `host.fabric`. The plugin is always a stand-in, and so are libnccl and libfabric in the fast tests."""

import pytest

from envkit.host.fabric import Fabric, detect_fabric
from envkit.host.nccl import ChosenInterface, ask_for_interface, nccl_settings
from tests.fakes import Venv, compile_library
from tests.support import envkit_json, write

NCCL_SOURCE = 'const char *texts[] = {"NCCL version %s+cuda12", "ncclNetPlugin_v8", "ncclNetPlugin_v9"};'
PLUGIN_FAILED = "nccl-plugin-failed"


class Machine:
    """A site with Slingshot, whose modules have put a folder on LD_LIBRARY_PATH."""

    def __init__(self, folder, prefix):
        self.prefix, self.folder = prefix, folder / "site"
        self.libfabric = compile_library(self.folder / "libfabric.so.1", "int fi_getinfo() { return 0; }")
        self.site_file = write(folder / "site.toml", '[fabric]\nkind = "Slingshot"')

    def plugin(self, *options, name="libnccl-net.so", interface=9, calls="fi_getinfo"):
        source = f"int {calls}(); int ncclNetPlugin_v{interface}; int start() {{ return {calls}(); }}"
        return compile_library(self.folder / name, source, self.libfabric, *options)

    def doctor(self, only="host.fabric", **variables):
        variables = {"ENVKIT_SITE": self.site_file, "LD_LIBRARY_PATH": self.folder, "HOME": self.folder, **variables}
        return envkit_json("doctor", "-p", self.prefix, "--only", only, env=variables)

    def finding(self, **variables):
        (finding,) = self.doctor(**variables).findings
        return finding


def with_nccl(folder, release="2.27.5"):
    venv = Venv(folder / "env")
    library = compile_library(folder / "libnccl.so.2", NCCL_SOURCE % release)
    venv.pip("nccl", "1", files={"nvidia/nccl/lib/libnccl.so.2": library.read_bytes()})
    return Machine(folder, venv.prefix)


@pytest.fixture
def machine(tmp_path):
    return with_nccl(tmp_path)


def test_a_plugin_that_fits_passes(machine):
    machine.plugin()
    run = machine.doctor()
    assert (run.findings, run.checks["host.fabric"]["detail"]) == ([], "NCCL's way to Slingshot")


def test_with_no_fabric_or_no_nccl_it_is_skipped(machine, tmp_path):
    write(machine.site_file, '[fabric]\nkind = "ethernet"')
    assert (machine.doctor().findings, machine.doctor().statuses) == ([], {"host.fabric": "skipped"})
    without_nccl = Machine(tmp_path, Venv(tmp_path / "bare").prefix).doctor()
    assert (without_nccl.findings, without_nccl.statuses) == ([], {"host.fabric": "skipped"})


def test_a_missing_plugin_is_an_error_only_for_a_job_that_needs_it(machine):
    assert (machine.finding()["rule"], machine.finding()["severity"]) == (PLUGIN_FAILED, "warning")
    assert machine.finding(SLURM_JOB_NUM_NODES=2)["severity"] == "error"
    assert "refuse to start" in machine.finding(NCCL_NET="Libfabric")["message"]


def test_a_plugin_under_another_name_is_found_as_this_release_of_nccl_would(machine, tmp_path):
    plugin = machine.plugin(name="libnccl-net-ofi.so")
    assert machine.finding()["fix"] == "export NCCL_NET_PLUGIN=ofi"
    for value in ("ofi", plugin, plugin.name, "absent,ofi"):
        assert machine.doctor(NCCL_NET_PLUGIN=value).findings == []
    write(machine.folder / ".nccl.conf", "NCCL_NET_PLUGIN=ofi\n")
    assert machine.doctor().findings == []
    old = with_nccl(tmp_path / "old", "2.20.5")
    assert old.finding(NCCL_NET_PLUGIN=old.plugin())["rule"] == PLUGIN_FAILED


def test_a_plugin_that_does_not_load(machine, tmp_path):
    machine.plugin(compile_library(tmp_path / "libhwloc.so.99", ""))
    assert "it needs libhwloc.so.99" in machine.finding()["message"]
    machine.plugin(calls="fi_newer")
    assert "has the symbol fi_newer" in machine.finding()["message"]
    write(machine.folder / "libnccl-net.so", "not a library")
    assert "does not load" in machine.finding()["message"]


def test_the_drivers_library_may_be_absent_on_a_login_node(machine, tmp_path):
    machine.plugin(compile_library(tmp_path / "libcuda.so.1", "int cuInit() { return 0; }"), calls="cuInit")
    assert machine.doctor().findings == []


@pytest.mark.parametrize(("interface", "advice"), [(5, "a newer plugin"), (11, "an older plugin")])
def test_a_plugin_for_another_nccl(machine, interface, advice):
    machine.plugin(interface=interface)
    finding = machine.finding()
    assert f"v{interface}, and NCCL 2.27 accepts only v8, v9" in finding["message"] and advice in finding["fix"]


@pytest.mark.parametrize(
    ("kind", "variables", "subjects"),
    [
        ("infiniband", {"NCCL_IB_DISABLE": 1}, ["NCCL_IB_DISABLE"]),
        ("infiniband", {"NCCL_IB_DISABLE": 0}, []),
        ("efa", {"NCCL_NET": "Socket", "NCCL_IB_DISABLE": 1}, ["NCCL_NET"]),
        ("ethernet", {"NCCL_IB_DISABLE": 1}, []),
    ],
)
def test_a_setting_that_means_tcp(machine, kind, variables, subjects):
    write(machine.site_file, f'[fabric]\nkind = "{kind}"')
    compile_library(machine.folder / "libibverbs.so.1", "")
    assert machine.doctor(**variables).problems == [("nccl-tcp-fallback", subject) for subject in subjects]


def test_nccls_own_infiniband_code_cannot_drive_slingshot(machine):
    machine.plugin()
    assert machine.doctor(NCCL_NET="IB").problems == [(PLUGIN_FAILED, "NCCL_NET")]


def test_infiniband_needs_a_libibverbs_that_loads(machine):
    write(machine.site_file, '[fabric]\nkind = "infiniband"')
    for name in ("libibverbs.so", "libibverbs.so.1"):
        write(machine.folder / name, "not a library")
    assert machine.doctor().problems == [("nccl-tcp-fallback", "libibverbs.so.1")]


@pytest.mark.parametrize(
    ("files", "fabric"),
    [
        ({"dev/cxi0": ""}, Fabric.SLINGSHOT),
        ({"ports/1/link_layer": "InfiniBand\n", "ports/1/state": "4: ACTIVE\n"}, Fabric.INFINIBAND),
        ({"ports/1/link_layer": "InfiniBand\n", "ports/1/state": "1: DOWN\n"}, None),
        ({"ports/1/link_layer": "Ethernet\n", "ports/1/state": "4: ACTIVE\n"}, Fabric.ROCE),
        ({"ports/1/link_layer": "Ethernet\n", "ports/1/state": "4: ACTIVE\n", "node_type": "4: RNIC\n"}, None),
        ({"device/vendor": "0x1d0f\n"}, Fabric.EFA),
    ],
)
def test_the_fabric_is_known_by_a_stand_in_for_sysfs(tmp_path, files, fabric):
    adapter = tmp_path / "sys/class/infiniband/adapter0"
    for name, text in files.items():
        write((tmp_path if name.startswith("dev/") else adapter) / name, text)
    if fabric is Fabric.EFA:
        (adapter / "device/driver").symlink_to("../../bus/pci/drivers/efa")
    assert detect_fabric(str(tmp_path)) is fabric


def test_a_variable_wins_over_nccls_config_file(tmp_path):
    config = write(tmp_path / "nccl.conf", "#NCCL_A=0\nNCCL_B=1\nNCCL_B=2\nNCCL_C=3\n")
    settings = nccl_settings({"NCCL_CONF_FILE": str(config), "NCCL_C": "4"})
    assert [settings.get(name) for name in ("NCCL_A", "NCCL_B", "NCCL_C")] == [None, "1", "4"]


def test_the_real_nccl_says_which_interface_it_picks(stack_with_nccl, nccl_wheel, tmp_path):
    def ask(line):
        variables = {"NCCL_CONF_FILE": str(write(tmp_path / "nccl.conf", f"{line}\nNCCL_DEBUG_FILE=/dev/null\n"))}
        library = str(nccl_wheel / "nvidia/nccl/lib/libnccl.so.2")
        return ask_for_interface(stack_with_nccl / "bin/python", library, variables, 60)

    assert ask("NCCL_SOCKET_IFNAME==lo") == ChosenInterface(name="lo", address="127.0.0.1")
    assert ask("NCCL_SOCKET_IFNAME=absent") == ChosenInterface()


def test_against_the_stacks_real_nccl_and_libfabric(stack_with_nccl, tmp_path):
    machine = Machine(tmp_path, stack_with_nccl)
    # With no run path of its own, the plugin follows Python's, which leads to conda's libfabric.
    machine.plugin()
    finding = machine.finding()
    assert finding["severity"] == "error" and f"{stack_with_nccl}/lib/libfabric.so.1" in finding["message"]
    assert finding["fix"].endswith(f"or export LD_PRELOAD={machine.libfabric}")

    run_path = f"-Wl,--enable-new-dtags,-rpath,{machine.folder}"
    machine.plugin(run_path)
    finding = machine.finding()
    assert finding["severity"] == "warning" and finding["message"].startswith("Importing mpi4py")

    # The system's libfabric is not always there, so a copy of conda's stands in for the site's.
    write(machine.libfabric, (stack_with_nccl / "lib/libfabric.so.1").read_bytes())
    preloaded = {"LD_PRELOAD": machine.libfabric, "LD_LIBRARY_PATH": f"{stack_with_nccl}/lib:{machine.folder}"}
    assert machine.doctor("host.fabric,linking", **preloaded).findings == []
    for interface, is_accepted in ((5, False), (6, True), (10, True), (11, False)):
        machine.plugin(run_path, interface=interface)
        assert (machine.doctor(**preloaded).findings == []) == is_accepted
