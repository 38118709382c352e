"""pslite doctor and a job agree on the provider of libfabric, and on why there is none."""

import json
import os
import subprocess

import pytest


@pytest.fixture
def examine(build):
    def run(**settings):
        command = [build / "bin/pslite", "doctor", "--json"]
        environment = {**os.environ, **settings}
        return json.loads(subprocess.run(command, env=environment, capture_output=True).stdout)

    return run


def outcome_of(report):
    return next(van for van in report["vans"] if van["name"] == "fabric")


def test_a_job_on_loopback_keeps_the_provider_on_loopback(examine):
    report = examine(DMLC_PS_VAN_TYPE="fabric", FI_PROVIDER="tcp")
    used = [provider for provider in report["providers"] if provider["used"]]
    assert [(provider["name"][:3], provider["domain"]) for provider in used] == [("tcp", "lo")]
    assert all(provider["reason"] for provider in report["providers"] if not provider["used"])
    assert outcome_of(report)["outcome"] == "works"
    assert report["job"]["van_between_hosts"] == "fabric"


@pytest.mark.parametrize(
    ("provider", "reason"), [("shm", "only within a host"), ("tcp;ofi_rxm", "USE_SRX=1")]
)
def test_a_provider_that_is_unfit_is_explained(examine, provider, reason):
    name = provider.replace(";", ",")
    report = examine(PSLITE_VAN="fabric,tcp", FI_PROVIDER=name, FI_OFI_RXM_USE_SRX="0")
    reasons = {offer["name"]: offer["reason"] for offer in report["providers"]}
    assert reason in reasons[provider]
    assert reason in outcome_of(report)["reason"]
    assert report["job"]["van_between_hosts"] == "tcp"


def test_a_provider_that_cannot_be_closed_safely_is_refused(examine):
    report = examine(PSLITE_VAN="fabric,tcp", FI_PROVIDER="tcp", FI_OFI_RXM_DEF_WAIT_OBJ="pollfd")
    if report["providers"][0]["libfabric"] != "1.17":
        pytest.skip("later releases of libfabric can be closed safely with these settings")
    assert "unset FI_OFI_RXM_DEF_WAIT_OBJ" in outcome_of(report)["reason"]
    report = examine(PSLITE_VAN="fabric,tcp", FI_PROVIDER="net")
    assert "set FI_PROVIDER=tcp" in outcome_of(report)["reason"]
    assert report["job"]["van_between_hosts"] == "tcp"
