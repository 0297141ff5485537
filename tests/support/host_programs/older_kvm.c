// SPDX-License-Identifier: GPL-2.0
/* An LD_PRELOAD library for QEMU that replaces KVM_PREDICT_EPTI_STATE with an unassigned ioctl. */
#include <sys/syscall.h>
#include <unistd.h>

#include "../../../kvm/eptI/abi.h"

#define UNASSIGNED_IOCTL	_IO(KVMIO, 0xff)

int ioctl(int fd, unsigned long request, void *argument)
{
	/* QEMU passes the request as an int, which sign-extends. */
	if ((unsigned int)request == KVM_PREDICT_EPTI_STATE)
		request = UNASSIGNED_IOCTL;
	return syscall(SYS_ioctl, fd, request, argument);
}
