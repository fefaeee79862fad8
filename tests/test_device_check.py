import zipfile

from device_check import check, steps_for


def test_it_goes_on_after_a_step_that_fails_or_hangs_and_reports_each(tmp_path):
    with zipfile.ZipFile(tmp_path / "carried-1.0-py3-none-any.whl", "w") as wheel:
        wheel.writestr("carried.py", "print('from the wheel')")
    steps = {"fails": ["-c", "1 / 0"], "uses a wheel": ["-c", "import carried, eplb"]}
    assert not check(steps, tmp_path / "report", tmp_path, 120)
    report = (tmp_path / "report").read_text()
    assert report.startswith("fails: failed with status 1\nuses a wheel: passed\n")
    assert "ZeroDivisionError" in report and "from the wheel" in report
    assert not check({"hangs": ["-c", "import signal; signal.pause()"]}, tmp_path / "report", tmp_path, 0.1)
    assert (tmp_path / "report").read_text().startswith("hangs: stopped after 0.1 s\n")
    assert check({"passes": ["-c", ""]}, tmp_path / "report", tmp_path, 120)


def test_an_npu_gets_no_step_of_cudas_and_is_told_what_it_lacks(tmp_path):
    steps = steps_for("npu")
    assert [name for name, words in steps.items() if "npu" in words] == ["machine", "doctor", "overhead"] == list(steps)
    assert not check({"machine": steps["machine"]}, tmp_path / "report", tmp_path, 120)
    assert "Missing: torch_npu." in (tmp_path / "report").read_text()
