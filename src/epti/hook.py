"""libvirt's qemu hook, which host/qemu-hook runs for `prepare`, `start` and `release`.

libvirt holds the domain's lock during the hook, so a call into libvirt would deadlock. This module
must therefore not import libvirt, even indirectly, nor click and rich, whose import is slow.
"""

import sys
from collections.abc import Sequence

from .core.domain_xml import MAX_XML_BYTES, DomainConfig, parse_xml
from .core.errors import EptiError
from .enforcement import admission, policy_file
from .system.local_host import LocalHost

# libvirt runs both operations before each new QEMU process: on start, restore, revert and incoming
# migration. `prepare` runs before any device is detached from the host. Only the XML of `start`
# includes the devices allocated from a network's pool.
START_OPERATIONS = ("prepare", "start")
RELEASE_OPERATION = "release"


def handle_operation(operation: str, domain: DomainConfig, local_host: LocalHost) -> None:
    has_write_access = policy_file.has_write_access(local_host)
    if operation == RELEASE_OPERATION:
        if has_write_access:
            policy_file.remove_policy_file(domain.uuid, local_host)
        return

    policy = admission.resolve_domain_policy(domain, local_host)
    # Only QEMU knows whether a guest with host-passthrough is booting or arriving.
    if refusal_reasons := admission.get_refusal_reasons(
        domain,
        policy,
        local_host,
        can_write_policy_file=has_write_access,
        include_qemu_checks=False,
    ):
        raise EptiError("; ".join(refusal_reasons))
    if has_write_access:
        key_set = policy_file.get_installed_key_set(domain.emulator, local_host)
        policy_file.write_policy_file(domain, policy, local_host, key_set=key_set, force=True)


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the hook. libvirt reports stderr on failure, and any stdout taints the domain."""
    arguments = sys.argv[1:] if arguments is None else arguments
    if len(arguments) < 2:
        print("usage: python3 -m epti.hook NAME OPERATION ... < domain.xml", file=sys.stderr)
        return 1
    if arguments[1] not in (*START_OPERATIONS, RELEASE_OPERATION):
        return 0
    try:
        domain_element = parse_xml(sys.stdin.buffer.read(MAX_XML_BYTES + 1), "the domain's XML")
        handle_operation(arguments[1], DomainConfig.from_element(domain_element), LocalHost())
    except (EptiError, OSError) as error:
        print(f"epti: {error}", file=sys.stderr)
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
