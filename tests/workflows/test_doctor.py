def test_doctor_reports_each_engine_and_the_energy_meter(run_cli):
    output = run_cli("doctor").stdout
    assert "Engine llamacpp" in output
    assert "Engine vllm" in output
    assert "energy" in output
