import ast
import os
import site
import subprocess
import sys
import sysconfig
import tomllib
import venv
from importlib import import_module
from pathlib import Path

import pytest

import pocketlm
from helpers import QUICK_FLAGS, ROOT
from pocketlm import SCRIPTS

ROOT_MODULES = ("gpt", "llama", *SCRIPTS)


def run_command(*command):
    environment = {key: value for key, value in os.environ.items() if key != "PYTHONPATH"}
    result = subprocess.run([*map(str, command)], capture_output=True, text=True, env=environment)
    assert result.returncode == 0, result.stderr
    return result.stdout


def install_package(*pip_arguments):
    """Return site-packages and the scripts directory of a new environment with the package."""
    pytest.importorskip("hatchling")
    venv.create(environment_directory := Path("environment").absolute())
    paths = sysconfig.get_paths(
        "venv", {"base": environment_directory, "platbase": environment_directory}
    )
    site_packages, scripts = Path(paths["purelib"]), Path(paths["scripts"])
    # The dependencies come from the current environment, so that nothing is downloaded.
    (site_packages / "dependencies.pth").write_text("\n".join(site.getsitepackages()))
    pip_flags = "--no-deps", "--no-build-isolation", "--no-index", "--no-compile"
    run_command(scripts / "python", "-m", "pip", "install", *pip_flags, *pip_arguments)
    assert run_command(scripts / "pocketlm", "--version") == f"pocketlm {pocketlm.__version__}\n"
    return site_packages, scripts


def get_source_files(package):
    return {path.relative_to(package) for path in package.rglob("*.py")}


@pytest.mark.parametrize("source", ["wheel", "sdist", "git"])
def test_installed_package_is_complete_and_runs(source, text_file):
    pytest.importorskip("hatchling")
    pytest.importorskip("build")
    if source == "git" and not (ROOT / ".git").exists():
        pytest.skip("needs a git clone")
    package = f"git+{ROOT.as_uri()}"
    if source != "git":
        flags = "--no-isolation", f"--{source}", "--outdir", "dist"
        run_command(sys.executable, "-m", "build", *flags, ROOT)
        [package] = Path("dist").iterdir()
    site_packages, scripts = install_package(package)

    top_level_names = {path.name.partition("-")[0] for path in site_packages.iterdir()}
    assert top_level_names == {"dependencies.pth", "pocketlm"}
    installed = site_packages / "pocketlm"
    if source != "git":  # which installs the last commit, not the working tree
        assert get_source_files(installed) == get_source_files(ROOT / "pocketlm")
    assert (installed / "py.typed").exists()
    for name in ROOT_MODULES:  # the script itself, not the line that re-exports it
        assert "def " in (installed / f"{name}.py").read_text(encoding="utf-8")
    usage = run_command(scripts / "pocketlm", "--help")
    assert all(script in usage for script in SCRIPTS)
    if source == "wheel":
        output = run_command(scripts / "pocketlm", "train", *QUICK_FLAGS, "--data", text_file)
        assert "pocketlm sample --ckpt" in output
        output = run_command(scripts / "pocketlm", "sample", "--ckpt", "--prompt", "The")
        assert output.startswith("The")
        program = (
            "from pocketlm.gpt import GPT; from pocketlm.llama import Llama; import pocketlm;"
            "assert type(pocketlm.load_model().module) is Llama"
        )
        run_command(scripts / "python", "-c", program)


def test_editable_install_runs_the_clone_even_beside_the_users_own_scripts(trained_runs):
    pytest.importorskip("editables")
    _, scripts = install_package("--editable", ROOT)
    program = f"""
import inspect, pathlib, pocketlm, pocketlm.llama
model = pocketlm.load_model({str(trained_runs["llama"])!r})
assert type(model.module) is pocketlm.llama.Llama and model.generate("The", temperature=0)
assert pathlib.Path(inspect.getfile(type(model.module))).samefile({str(ROOT / "llama.py")!r})
"""
    Path("experiment.py").write_text(
        program + "import llama; assert type(model.module) is llama.Llama"
    )
    run_command(scripts / "python", "experiment.py")

    Path("train.py").write_text(program + "print('finished')")
    Path("evaluate.py").write_text("raise SystemExit('the wrong evaluate.py was imported')")
    assert run_command(scripts / "python", "train.py") == "finished\n"


@pytest.mark.parametrize("name", ROOT_MODULES)
def test_a_clone_has_one_copy_of_each_script(name):
    assert (ROOT / "pocketlm" / f"{name}.py").read_text().startswith(f"from {name} import *")
    attribute = {"gpt": "GPT", "llama": "Llama"}.get(name, "main")
    modules = import_module(name), import_module(f"pocketlm.{name}")
    assert getattr(modules[0], attribute) is getattr(modules[1], attribute)


def test_the_root_contains_only_the_scripts_and_conftest():
    assert len(ROOT_MODULES) == 9
    assert {path.stem for path in ROOT.glob("*.py")} == {*ROOT_MODULES, "minimal", "conftest"}


def test_the_package_never_imports_transformers_peft_or_trl():
    paths = [*ROOT.glob("*.py"), *ROOT.glob("pocketlm/**/*.py"), *ROOT.glob("examples/*.py")]
    for path in paths:
        modules = []
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.Import):
                modules += [alias.name for alias in node.names]
            elif isinstance(node, ast.ImportFrom):
                modules.append(node.module or "")
            elif isinstance(node, ast.Call) and "import" in ast.unparse(node.func):
                modules += [arg.value for arg in node.args[:1] if isinstance(arg, ast.Constant)]
        packages = {module.partition(".")[0] for module in modules}
        assert not packages & {"transformers", "peft", "trl"}, path


def test_the_version_flag_does_not_import_torch():
    program = "import sys, pocketlm.__main__ as m; m.main(['--version']); print(*sys.modules)"
    output = subprocess.check_output([sys.executable, "-c", program], cwd=ROOT, text=True)
    assert pocketlm.__version__ in output and "torch" not in output.split()


def test_an_unknown_command_exits_with_the_usage():
    with pytest.raises(SystemExit, match="usage: pocketlm"):
        import_module("pocketlm.__main__").main(["pretrain"])


def test_requirements_are_the_packages_dependencies():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    requirements = (ROOT / "requirements.txt").read_text().partition("#")[0].split()
    assert requirements == project["dependencies"]
