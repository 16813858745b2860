import inspect
import json
import re
import subprocess
import sys
import textwrap
from typing import Any

import pytest
from helpers import EXAMPLES, ROOT, make_train_command, read_losses, run_command

import coconut_jax
from coconut_jax.commands.catalog import COMMANDS
from coconut_jax.commands.cli import main
from coconut_jax.data.options import DataOptions
from coconut_jax.data.readers.files import read_examples
from coconut_jax.data.tasks.named import NAMED_DATASETS
from coconut_jax.methods.settings import Settings
from coconut_jax.runtime.declarations import Flag, read_flags, read_public_flags
from coconut_jax.runtime.flags import SCALAR_TYPES, get_scalar_type
from coconut_jax.tools.prompting.methods import PROMPTING_METHODS


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("fit", "Choose from: train, eval, generate, inspect, data"),
        ("train", "train needs --dataset"),
        ("train --dataset=prosa", "one of: prosqa, prosqa_balanced, prosqa_mixed"),
        ("train --dataset=missing.json", "no data set, file or directory 'missing.json'"),
        ("train --dataset=prosqa --method=cocoa", "Choose from: coconut, cot, no_cot"),
        ("train --dataset=prosqa --preset=huge", "Choose from: paper, small, tiny"),
        ("train --dataset=prosqa --dtype=half", "should be one of float32, bfloat16"),
        ("train --dataset=prosqa --batch_size=0", "--batch_size should be from 1 to 100,000"),
        ("train --dataset=prosqa --learning_rate=nan", "--learning_rate should be"),
        ("train --dataset=prosqa --max_steps=many", "--max_steps=many"),
        ("train --dataset=prosqa --mesh=data=3", "takes 3 device(s), but there are 1"),
        ("train --dataset=prosqa --thoughts=2", "Unknown command line flag 'thoughts'"),
        ("train --datset=prosqa", "Did you mean: dataset"),
        ("generate --workdir=nowhere", "generate needs --question"),
        ("train --dataset=prosqa --max_steps=0", "--max_steps should be at least 1"),
        ("train --flagfile=missing.flags", "missing.flags"),
        ("data --dataset=prosqa --split=other", "Choose from: train, validation, test"),
        ("train --dataset=prosqa --mesh=data=1,model=2", "--mesh should give sizes to data, fsdp"),
        ("train --dataset=prosqa --hosts=2", "Several hosts need --coordinator"),
        ("train --dataset=prosqa --hops=3", "prosqa has no use for --hops"),
        ("train --dataset=prosqa --digits=3", "prosqa has no use for --digits"),
        ("train --dataset=prosqa --recipe=gsm8k", "tiny has one recipe"),
        ("train --dataset=prosqa --advance_at=soon", "a number or none"),
        (
            "train --dataset=prosqa --method=icot_si --removal_rate=1e-320",
            "--removal_rate should be from 0.001",
        ),
        (
            "train --dataset=prosqa --method=icot_si --removal_rate=1e308",
            "--removal_rate should be from",
        ),
        ("train --dataset=prontoqa --hops=1000", "--hops should be from 1 to 50"),
        ("data --dataset=multiplication --digits=100", "--digits should be from 1 to 20"),
        *(
            (f"train --dataset=prosqa --{flag}=1000000000", f"--{flag} should be from")
            for flag in ("max_stage", "epochs", "min_epoch_size", "max_new_tokens", "batch_size")
        ),
        ("data --dataset=gsm8k --preset=tiny", "the same under every preset"),
        ("data --dataset=prosqa --output=x.xlsx", "should end in one of"),
        ("table --methods=cot,no_cot --pauses=3", "--pauses would have no effect on cot, no_cot"),
        ("prompt --dataset=prosqa --method=cot", "Choose from: direct, zero_shot_cot"),
        ("prompt --dataset=prosqa --method=pal --samples=3", "--samples would have no effect"),
        ("table --methods=pal --epochs=3", "--epochs would have no effect on pal"),
        ("table --methods=cot --samples=3", "--samples would have no effect on cot"),
        ("table --methods=cot,cocoa", "Unknown method 'cocoa'"),
        ("table --datasets=prosqa,nowhere", "no data set, file or directory 'nowhere'"),
        ("table --seeds=one", "--seeds should be an integer"),
        ("table --sweep=speed=1,2", "Unknown setting to sweep 'speed'"),
        ("table --sweep=learning_rate=fast", "--learning_rate should be a number"),
        ("table --sweep=learning_rate=1e-4,-1", "--learning_rate should be"),
        ("table --sweep=epochs=9 --epochs=9", "which no other flag may set"),
        ("table --sweep=speed=1,2 --sweep=epochs=9", "Unknown setting to sweep 'speed'"),
        ("table --figure_format=gif", "Choose from: png, pdf, svg"),
        ("train --dataset=prosqa --method_file=missing.py", "missing.py"),
        ("table --seeds=0,-1", "--seed should be from 0"),
        ("table --digits=3", "has no use for --digits"),
        ("import --workdir=new --input=checkpoint_49", "There is no file checkpoint_49"),
        ("estimate --dataset=prosqa --device=h1000", "Choose from: h100, h200"),
        ("eval --workdir=s3://bucket/run", "neither a directory nor a gs:// address"),
        ("eval --workdir=nowhere", "is not a run directory"),
        ("generate --workdir=nowhere --question=Is it", "Unexpected 'it'"),
    ],
)
def test_invalid_arguments_print_an_error_of_at_most_two_lines(
    arguments, message, capsys, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    assert main(arguments.split()) == 1
    stdout, stderr = capsys.readouterr()
    error = stderr[stderr.index("Error: ") :]
    assert message in error
    assert len(error.splitlines()) <= 2
    assert not stdout
    assert not list(tmp_path.iterdir())


def test_help_lists_only_the_flags_of_the_command(capsys):
    assert main(["generate", "--help"]) == 0
    lines = capsys.readouterr().out.splitlines()
    flags = [line.split()[0] for line in lines if line.startswith("  --")]
    inference_flags = "--thoughts --samples --temperature --sampler --seed --soft_tokens --loops"
    other_flags = "--method_file --allow_changed_code --attention --json --flagfile"
    assert " ".join(flags) == f"--workdir --question {inference_flags} {other_flags}"


def test_help_imports_no_large_library():
    script = "import sys; from coconut_jax.commands.cli import main; main(['train', '--help']); "
    script += "sys.exit(len({'jax', 'transformers', 'scipy', 'matplotlib'} & set(sys.modules)))"
    subprocess.run([sys.executable, "-c", script], check=True, capture_output=True)


def test_help_lists_every_dataset_and_prompting_method(capsys):
    assert main(["prompt", "--help"]) == 0
    words = set(re.findall(r"\w+", capsys.readouterr().out))
    assert {*NAMED_DATASETS, *PROMPTING_METHODS} <= words


@pytest.mark.parametrize("name", COMMANDS)
def test_help_defaults_match_the_signature_of_the_python_function(name, capsys):
    assert main([name, "--help"]) == 0
    entries = dict(re.findall(r"^  --(\w+) (.*)", capsys.readouterr().out, re.MULTILINE))
    function = getattr(coconut_jax, COMMANDS[name].function)
    for flag, parameter in inspect.signature(function).parameters.items():
        if isinstance(parameter.default, str | int):
            assert f"(default: {parameter.default})".lower() in entries[flag].lower()


@pytest.mark.parametrize("name", COMMANDS)
def test_every_flag_has_a_help_text_and_a_type_that_the_function_accepts(name):
    command = COMMANDS[name]
    parameters = inspect.signature(getattr(coconut_jax, command.function)).parameters
    annotations = Settings.get_types() | DataOptions.get_types()
    annotations |= {argument: parameters[argument].annotation for argument in parameters}
    for flag_name, flag in command.read_flags().items():
        assert flag.description, flag_name
        assert "As for" not in flag.description, flag_name
        if (scalar_type := get_scalar_type(annotations.get(flag_name, Any))) in SCALAR_TYPES:
            assert get_scalar_type(flag.annotation) is scalar_type, flag_name


def test_flags_are_read_from_a_signature_and_its_docstring(tmp_path):
    (tmp_path / "tool.py").write_text(
        textwrap.dedent('''
        NAME = "x"
        def run(path: Path, *, mesh: str = NAME, loops: Annotated[int | None, Range(2)] = None):
            """Runs.

            Args:
                path: A file, whose entry
                    has two lines. In Python, also a stream.
                mesh: As for `train`. More.
                loops: The count.

            Returns:
                path: Not an argument.
            """
        ''')
    )
    assert read_flags(tmp_path / "tool.py", "run") == {
        "path": Flag(str, "A file, whose entry has two lines.", is_required=True),
        "mesh": Flag(str, f"{read_public_flags('train')['mesh'].description} More.", "x"),
        "loops": Flag(int, "The count. At least 2."),
    }


@pytest.mark.parametrize(
    ("command", "flag", "defaults"),
    [
        ("train", "learning_rate", ["0.0001 under paper", "under tiny"]),
        ("train", "method", ["coconut"]),
        ("eval", "split", ["test"]),
        ("table", "workdir", ["runs/table"]),
    ],
)
def test_help_shows_defaults(capsys, command, flag, defaults):
    assert main([command, "--help"]) == 0
    entry = capsys.readouterr().out.split(f"\n  --{flag} ")[1].split("\n  --")[0]
    default_text = entry[entry.index("(default: ") :]
    assert all(str(default) in default_text for default in defaults)


def test_data_reads_a_flagfile_and_writes_a_split_but_never_overwrites_a_file(
    dataset, tmp_path, capsys
):
    output = tmp_path / "out.json"
    (tmp_path / "flags").write_text(f"--dataset={dataset}\n--split=test\n--output={output}\n")
    assert main(["data", f"--flagfile={tmp_path}/flags"]) == 0
    assert "test split, preset paper: 7 examples" in capsys.readouterr().out
    assert main(["data", f"--flagfile={tmp_path}/flags", "--split=train"]) == 1
    assert read_examples(output) == EXAMPLES["test"]


def test_inspect_uses_the_first_batch_unshuffled(dataset, checkpoint, capsys):
    flags = f"--dataset={dataset} --model={checkpoint} --batch_size=3 --stage=2 --max_stage=1"
    assert main(["inspect", *flags.split(), "--nopad_thoughts", "--json"]) == 0
    result = json.loads(capsys.readouterr().out)
    assert result["thoughts"] == [0, 1, 1]
    questions = [text.split("\n")[0] for text in result["texts"]]
    assert questions == [example.question for example in EXAMPLES["train"][:3]]


@pytest.mark.release
def test_train_on_a_cpu_defaults_to_tiny_and_prints_one_json_object(tmp_path):
    sample = ROOT / "data" / "sample.json"
    result = run_command(
        "train", f"--dataset={sample}", f"--workdir={tmp_path}", "--max_steps=2", "--json"
    )
    assert json.loads(result.stdout) == json.loads((tmp_path / "results.json").read_text())
    assert result.stderr.startswith("Preset tiny, the default on a CPU.")
    assert "--preset=paper" in result.stderr.splitlines()[0]


@pytest.mark.slow
def test_without_tfds_a_file_trains_and_a_named_dataset_prints_a_one_line_error(
    dataset, checkpoint, tmp_path
):
    (tmp_path / "sitecustomize.py").write_text(
        "import sys; sys.modules['tensorflow_datasets'] = None"
    )
    command = make_train_command(dataset, checkpoint, tmp_path / "run", max_steps=1)
    assert run_command(*command, PYTHONPATH=str(tmp_path)).returncode == 0
    assert len(read_losses(tmp_path / "run")) == 1
    result = run_command("data", "--dataset=prosqa", PYTHONPATH=str(tmp_path))
    (line,) = result.stderr.splitlines()
    assert result.returncode == 1
    assert "pip install tensorflow-datasets" in line


def test_make_passes_the_question_without_shell_expansion(tmp_path):
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin/python").write_text('#!/bin/sh\nprintf "%s\\n" "$@"\n')
    (tmp_path / "bin/python").chmod(0o755)
    (tmp_path / "pyvenv.cfg").touch()
    (tmp_path / "installed-cpu").touch()
    question = """Is Tom's "$5" a `date`; or $(date) #1?"""
    command = ["make", "-s", "generate", f"VENV={tmp_path}", "JAX=cpu", "WORKDIR=my run", "FLAGS="]
    stdout = subprocess.check_output([*command, f"QUESTION={question}"], cwd=ROOT, text=True)
    assert stdout.splitlines()[2:] == ["generate", "--workdir=my run", f"--question={question}"]


@pytest.mark.slow
def test_non_ascii_characters_are_escaped_on_an_ascii_terminal(tmp_path):
    file = tmp_path / "accents.json"
    file.write_text(json.dumps([{"question": "Café?", "steps": [], "answer": "Oui"}]))
    assert "Caf\\xe9?" in run_command("data", f"--dataset={file}", PYTHONIOENCODING="ascii").stdout


def test_generate_does_not_import_the_slow_libraries_that_only_training_needs():
    code = "import sys, coconut_jax.tools.generate; print(*sys.modules)"
    imported = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"transformers", "scipy.optimize", "networkx.classes", "matplotlib"} & set(imported)
