// SPDX-License-Identifier: GPL-2.0
/*
 * An LD_PRELOAD library that makes QEMU retry KVM_RUN after ENOMEM. Otherwise QEMU stops
 * the guest permanently, which allows only one injected failure per boot.
 */
#include <errno.h>
#include <linux/kvm.h>
#include <stdio.h>
#include <sys/syscall.h>
#include <unistd.h>

int ioctl(int fd, unsigned long request, void *argument)
{
	int result = syscall(SYS_ioctl, fd, request, argument);

	if (request == KVM_RUN && result < 0 && errno == ENOMEM) {
		fputs("KVM_RUN: ENOMEM\n", stderr);
		errno = EINTR;
	}
	return result;
}
