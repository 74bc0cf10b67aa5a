"""The InferenceService against what KServe and Knative admit, with their default settings.

Neither is run. The rules restate, from pkg/apis/serving in each, KServe's
inference_service_validation.go, and Knative's fieldmask.go, k8s_validation.go and
revision_validation.go.
"""

import re

import pytest
import yaml

from logitree_cli.commands.flags import parse
from tests.support import servers

DEADLINE = "serving.knative.dev/progress-deadline"
# KServe keeps these, and hands the rest of a predictor to Knative as a pod.
COMPONENT = "minReplicas maxReplicas scaleTarget scaleMetric containerConcurrency timeout"
ALLOWED = {
    "predictor": f"{COMPONENT} containers volumes serviceAccountName imagePullSecrets",
    "container": "name image imagePullPolicy command args workingDir env envFrom ports resources "
    "startupProbe readinessProbe livenessProbe securityContext volumeMounts",
    "port": "containerPort name protocol",
    "valueFrom": "secretKeyRef configMapKeyRef",
    "probe": "httpGet tcpSocket exec grpc initialDelaySeconds timeoutSeconds periodSeconds "
    "successThreshold failureThreshold",
    "securityContext": "allowPrivilegeEscalation capabilities readOnlyRootFilesystem runAsGroup "
    "runAsNonRoot runAsUser seccompProfile",
    "capabilities": "drop",
    "volume": "name secret configMap projected emptyDir",
    "mount": "name mountPath readOnly subPath",
}
PORT_NAMES = {"h2c", "http1"}
RESERVED_PORTS = {8008, 8012, 8013, 8022, 9090, 9091}
RESERVED_PATHS = {"/", "/dev", "/dev/log", "/tmp", "/var", "/var/log"}
RESERVED_VARIABLES = {"PORT", "K_SERVICE", "K_CONFIGURATION", "K_REVISION"}


@pytest.fixture
def service():
    return yaml.safe_load((servers.ROOT / "deploy/inference-service.yaml").read_text())


def container_of(service):
    [container] = service["spec"]["predictor"]["containers"]
    return container


def strays(kind, *objects):
    for fields in objects:
        yield from (f"{kind}.{name}" for name in fields.keys() - set(ALLOWED[kind].split()))


def faults(service):
    predictor, container = service["spec"]["predictor"], container_of(service)
    yield from strays("predictor", predictor)
    yield from strays("volume", *predictor["volumes"])
    yield from container_faults(container)
    yield from probe_faults(container)
    if not re.fullmatch(r"[a-z]([-a-z0-9]*[a-z0-9])?", service["metadata"]["name"]):
        yield "name"
    if not 0 <= predictor["timeout"] <= 600:
        yield "timeout"
    if {x["name"] for x in predictor["volumes"]} != {x["name"] for x in container["volumeMounts"]}:
        yield "unmatched volume"
    # This one is admitted, but the revision then fails while its first build still runs.
    annotations, startup = service["metadata"]["annotations"], container["startupProbe"]
    count, unit = re.fullmatch(r"(\d+)([smh])", annotations.get(DEADLINE, "600s")).groups()
    if (
        int(count) * 60 ** "smh".index(unit)
        <= startup["periodSeconds"] * startup["failureThreshold"]
    ):
        yield "progress deadline"


def container_faults(container):
    yield from strays("container", container)
    yield from strays("port", *container["ports"])
    yield from strays("mount", *container["volumeMounts"])
    yield from strays("valueFrom", *(own.get("valueFrom", {}) for own in container["env"]))
    yield from strays("securityContext", security := container["securityContext"])
    yield from strays("capabilities", security["capabilities"])
    port, *more = container["ports"]
    if more or port["containerPort"] in RESERVED_PORTS or port.get("name", "h2c") not in PORT_NAMES:
        yield "ports"
    yield from RESERVED_VARIABLES & {own["name"] for own in container["env"]}
    yield from RESERVED_PATHS & {own["mountPath"] for own in container["volumeMounts"]}


def probe_faults(container):
    for name in "startupProbe", "readinessProbe", "livenessProbe":
        yield from strays("probe", probe := container[name])
        if len(probe.keys() & {"httpGet", "tcpSocket", "exec", "grpc"}) != 1:
            yield f"{name} handlers"
    # With no period Knative probes in a way of its own, which takes neither of these.
    if not (readiness := container["readinessProbe"]).get("periodSeconds"):
        yield from readiness.keys() & {"timeoutSeconds", "failureThreshold"}


def test_it_is_admitted(service):
    assert list(faults(service)) == []


def test_its_command_serves_the_port_that_is_probed_and_has_time_to_stop(service):
    arguments = parse((container := container_of(service))["args"])
    probed = {value["httpGet"]["port"] for key, value in container.items() if key.endswith("Probe")}
    assert probed == {arguments.http_port} == {container["ports"][0]["containerPort"]}
    # Knative makes a pod's grace period of this.
    assert service["spec"]["predictor"]["timeout"] > arguments.limits.grace_seconds


def test_the_rules_find_faults(service):
    service["spec"]["predictor"]["terminationGracePeriodSeconds"] = 40
    del service["metadata"]["annotations"][DEADLINE]
    del container_of(service)["readinessProbe"]["periodSeconds"]
    container_of(service)["ports"].append({"containerPort": 8001, "name": "h2c"})
    assert set(faults(service)) == {
        "predictor.terminationGracePeriodSeconds",
        "progress deadline",
        "timeoutSeconds",
        "ports",
    }
