// SPDX-License-Identifier: GPL-2.0
/*
 * An LD_PRELOAD library for QEMU that changes what KVM reports.  It removes the capabilities in
 * $REMOVED_EPTI_CAPABILITIES, and adds the features in $ADDED_CPUID_7_EDX and
 * $ADDED_ARCH_CAPABILITIES.
 */
#include <stdlib.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "../../../kvm/eptI/abi.h"

#define MSR_IA32_ARCH_CAPABILITIES	0x10a

static unsigned int get_mask(const char *variable)
{
	return strtoul(getenv(variable) ?: "0", NULL, 0);
}

int ioctl(int fd, unsigned long request, void *argument)
{
	int result = syscall(SYS_ioctl, fd, request, argument);
	struct kvm_cpuid2 *cpuid = argument;
	struct kvm_msrs *msrs = argument;

	/* QEMU passes the request as an int, which sign-extends. */
	request = (unsigned int)request;
	if (request == KVM_CHECK_EXTENSION && (unsigned int)(long)argument == KVM_CAP_EPTI)
		return result & ~get_mask("REMOVED_EPTI_CAPABILITIES");
	if (request == KVM_GET_MSRS && result == 1 &&
	    msrs->entries[0].index == MSR_IA32_ARCH_CAPABILITIES)
		msrs->entries[0].data |= get_mask("ADDED_ARCH_CAPABILITIES");
	if (request != KVM_GET_SUPPORTED_CPUID || result)
		return result;

	for (unsigned int i = 0; i < cpuid->nent; i++)
		if (cpuid->entries[i].function == 7 && !cpuid->entries[i].index)
			cpuid->entries[i].edx |= get_mask("ADDED_CPUID_7_EDX");
	return 0;
}
