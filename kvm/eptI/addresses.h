/* SPDX-License-Identifier: GPL-2.0 */
/* The guest-virtual addresses of EPTI's pages.  This also builds in user space. */
#ifndef __KVM_EPTI_ADDRESSES_H
#define __KVM_EPTI_ADDRESSES_H

#include <linux/sizes.h>

#include "guest_linux.h"

#define EPTI_CODE_BASE		EPTI_TOP_L3_ADDRESS(EPTI_LINUX_CODE_ENTRY)
#define EPTI_LDT_COPIES		(EPTI_CODE_BASE - SZ_512M)
#define EPTI_AREA_ALIASES	(EPTI_CODE_BASE - 4 * SZ_16M)
#define EPTI_GROUP_STUBS	(EPTI_CODE_BASE + SZ_1G - 5 * SZ_16M)
#define EPTI_SYSCALL_STUBS	(EPTI_CODE_BASE + SZ_1G - 3 * SZ_16M)
#define EPTI_EXIT_STUBS		(EPTI_CODE_BASE + SZ_1G - 2 * SZ_16M)
#define EPTI_VECTOR_STUBS	(EPTI_CODE_BASE + SZ_1G - SZ_16M)

#endif
