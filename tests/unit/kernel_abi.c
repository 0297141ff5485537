// SPDX-License-Identifier: GPL-2.0
/* Compiled to assembly only, once with the stock kernel headers and once with the patched ones. */
#include <linux/kbuild.h>
#include <linux/kvm_host.h>

#define FIELD(type, field)	DEFINE(type.field, offsetof(struct type, field))

static void __used define_offsets(void)
{
	/* kernel/entry/kvm.c */
	FIELD(kvm_vcpu, run);
	FIELD(kvm_vcpu, stat.signal_exits);

	/* arch/x86/events/intel/core.c */
	FIELD(kvm_vcpu, arch.pmu);
	FIELD(kvm_pmu, host_cross_mapped_mask);
	FIELD(kvm_pmu, ds_area);
	FIELD(kvm_pmu, pebs_data_cfg);

	DEFINE(size, sizeof(struct kvm_vcpu));
}
