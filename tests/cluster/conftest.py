"""The cluster suite. It installs the chart, so give it a cluster that you can throw away.

On kind, with kubectl and helm on the PATH:

    docker build -t localhost/turnout:test . && kind load docker-image localhost/turnout:test
    pip install -r tests/cluster/requirements.txt
    TOOLBOX_IMAGE=busybox:1.37 NATS_IMAGE=nats:2.10 pytest tests/cluster
"""

import pytest
from kube import resource
from release import Release
from tenant import FIRST_EXAMPLE, Tenant


@pytest.fixture(scope="session")
def release():
    release = Release({"resyncInterval": "15s", "leaseDuration": "8s"})
    release.create()
    release.notes = release.install()
    yield release
    release.helm("uninstall", "turnout", "--ignore-not-found")
    release.delete()


@pytest.fixture(scope="module")
def tenant(release, request):
    """A namespace with the first example live, on a Switch that has the module's SWITCH as its spec."""
    tenant = Tenant(request.module.__name__.replace("_", "-"))
    tenant.create()
    tenant.apply(resource("Switch", "default", **getattr(request.module, "SWITCH", {})), *FIRST_EXAMPLE)
    tenant.wait_all_ready()
    yield tenant
    tenant.delete()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    """Shows a failed test's namespace and the operator's log."""
    report = yield
    release = getattr(item, "funcargs", {}).get("release")
    if report.failed and release:
        namespace = item.funcargs.get("tenant", release)
        report.sections.append(("objects", namespace.kubectl("get", "turnout,pods", "-o", "wide")))
        log = release.kubectl(
            "logs", "-l", "app.kubernetes.io/name=turnout-operator", "--tail=10", "--ignore-errors"
        )
        report.sections.append(("operator", log))
    return report
