import zipfile

from device_check import check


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
