/* SPDX-License-Identifier: GPL-2.0 */
/* The labels of templates.S. */
#ifndef __KVM_EPTI_TEMPLATES_H
#define __KVM_EPTI_TEMPLATES_H

#include <linux/types.h>

struct patch_point {
	u16 end;
	u16 kind;
};

extern const struct patch_point epti_patch_points[], epti_patch_points_end[];
extern const u8 epti_templates[];

#define DECLARE_STUB_BODY(name)							\
	extern const u8 epti_##name[], epti_##name##_saved[], epti_##name##_moved[],	\
			epti_##name##_restored[], epti_##name##_end[]

DECLARE_STUB_BODY(syscall);
DECLARE_STUB_BODY(interrupt);
DECLARE_STUB_BODY(fault);
DECLARE_STUB_BODY(sysret);
DECLARE_STUB_BODY(iret);

extern const u8 epti_iret_checks[], epti_iret_checks_end[];
extern const u8 epti_loads[], epti_loads_end[];
extern const u8 epti_group_test[], epti_group_test_end[];
extern const u8 epti_verw[], epti_verw_end[];
extern const u8 epti_swapgs[], epti_swapgs_end[];
extern const u8 epti_sysexit[], epti_sysexit_end[];
extern const u8 epti_sysretq[], epti_sysretq_end[];
extern const u8 epti_sysretl[], epti_sysretl_end[];
extern const u8 epti_iretq[], epti_iretq_end[];
extern const u8 epti_jump[], epti_jump_end[];

#endif
