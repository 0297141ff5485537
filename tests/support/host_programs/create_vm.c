// SPDX-License-Identifier: GPL-2.0
/* Repeatedly create a VM and a vCPU and set the policy, failing each allocation in turn. */
#include <err.h>
#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <unistd.h>

#include "../../../kvm/eptI/abi.h"

static int fail_nth_fd;

/*
 * Makes the allocation with the 1-based @allocation_number fail, or none if it is 0.
 * Returns the remaining count of the previous setting.
 */
static int set_fail_nth(int allocation_number)
{
	char remaining_text[16] = "";

	if (pread(fail_nth_fd, remaining_text, sizeof(remaining_text) - 1, 0) < 0 ||
	    dprintf(fail_nth_fd, "%d", allocation_number) < 0)
		err(1, "fail-nth");
	return atoi(remaining_text);
}

static struct kvm_epti_status get_status(int vm_fd)
{
	struct kvm_epti_status status = {};

	if (ioctl(vm_fd, KVM_GET_EPTI_STATUS, &status))
		err(1, "KVM_GET_EPTI_STATUS");
	return status;
}

/* Sets the policy of @vm_fd to require. Returns whether the first attempt failed. */
static int set_policy(int vm_fd)
{
	struct kvm_epti_config config = { .policy = KVM_EPTI_POLICY_REQUIRE };
	struct kvm_epti_status initial_status = get_status(vm_fd), final_status;

	if (!ioctl(vm_fd, KVM_SET_EPTI_CONFIG, &config))
		return 0;
	if (errno != ENOMEM)
		err(1, "KVM_SET_EPTI_CONFIG");
	final_status = get_status(vm_fd);
	if (memcmp(&initial_status, &final_status, sizeof(final_status)))
		errx(1, "KVM_SET_EPTI_CONFIG failed with ENOMEM but changed the status");
	if (ioctl(vm_fd, KVM_SET_EPTI_CONFIG, &config) ||
	    get_status(vm_fd).policy != config.policy)
		errx(1, "the retry of KVM_SET_EPTI_CONFIG did not set policy %u", config.policy);
	return 1;
}

int main(void)
{
	int kvm_fd = open("/dev/kvm", O_RDWR), remaining_count = 0;
	int vm_failure_count = 0, vcpu_failure_count = 0, policy_failure_count = 0;

	fail_nth_fd = open("/proc/thread-self/fail-nth", O_RDWR);
	if (kvm_fd < 0 || fail_nth_fd < 0)
		err(1, "open");

	for (int allocation_number = 1; !remaining_count; allocation_number++) {
		int vm_fd, vcpu_fd, saved_errno;

		set_fail_nth(allocation_number);
		vm_fd = ioctl(kvm_fd, KVM_CREATE_VM, 0);
		vcpu_fd = vm_fd < 0 ? -1 : ioctl(vm_fd, KVM_CREATE_VCPU, 0);
		saved_errno = errno;
		policy_failure_count += vcpu_fd >= 0 && set_policy(vm_fd);
		remaining_count = set_fail_nth(0);

		if (vcpu_fd < 0 && saved_errno != ENOMEM)
			errx(1, "failing allocation %d gave errno %d, expected ENOMEM",
			     allocation_number, saved_errno);
		vm_failure_count += vm_fd < 0;
		vcpu_failure_count += vm_fd >= 0 && vcpu_fd < 0;
		close(vcpu_fd);
		close(vm_fd);
	}
	printf("vm_failures %d\nvcpu_failures %d\npolicy_failures %d\n", vm_failure_count,
	       vcpu_failure_count, policy_failure_count);
	return 0;
}
