// SPDX-License-Identifier: GPL-2.0
/* An LD_PRELOAD library for QEMU that changes KVM's status fields to undefined enum values. */
#include <sys/syscall.h>
#include <unistd.h>

#include "../../../kvm/eptI/abi.h"

#define UNKNOWN_VALUE_OFFSET	1000

int ioctl(int fd, unsigned long request, void *argument)
{
	int result = syscall(SYS_ioctl, fd, request, argument);
	struct kvm_epti_status *status = argument;

	if (!result && request == KVM_GET_EPTI_STATUS) {
		status->policy += UNKNOWN_VALUE_OFFSET;
		status->state += UNKNOWN_VALUE_OFFSET;
		status->reason += UNKNOWN_VALUE_OFFSET;
		status->tracking += UNKNOWN_VALUE_OFFSET;
	}
	return result;
}
