// SPDX-License-Identifier: GPL-2.0
/* The module parameters, and the detection of host features. */
#include <linux/moduleparam.h>

#include "epti.h"
#include "params.h"

struct enum_param {
	const char *const *names;
	unsigned int count;
	unsigned int value;
};

static int set_enum_param(const char *name, const struct kernel_param *param)
{
	struct enum_param *enum_param = param->arg;
	int value = __sysfs_match_string(enum_param->names, enum_param->count, name);

	if (value < 0)
		return value;

	WRITE_ONCE(enum_param->value, value);
	return 0;
}

static int get_enum_param(char *buffer, const struct kernel_param *param)
{
	struct enum_param *enum_param = param->arg;

	return sysfs_emit(buffer, "%s\n", enum_param->names[enum_param->value]);
}

static const struct kernel_param_ops enum_param_ops = { .set = set_enum_param,
						      .get = get_enum_param };

static const char *const policy_names[] = {
	[KVM_EPTI_POLICY_OFF] = "off",
	[KVM_EPTI_POLICY_AUTO] = "auto",
	[KVM_EPTI_POLICY_REQUIRE] = "require",
	[KVM_EPTI_POLICY_FORCE] = "force",
};

static struct enum_param policy_param = {
	policy_names, ARRAY_SIZE(policy_names), KVM_EPTI_POLICY_AUTO,
};

module_param_cb(epti, &enum_param_ops, &policy_param, 0644);
MODULE_PARM_DESC(epti,
		 "Meltdown policy of new VMs, until their VMM sets one: off, auto (default), require or force");

static const char *const mds_names[] = {
	[KVM_EPTI_MDS_OFF] = "off",
	[KVM_EPTI_MDS_AUTO] = "auto",
	[KVM_EPTI_MDS_CLEAR] = "clear",
};

static struct enum_param mds_param = { mds_names, ARRAY_SIZE(mds_names), KVM_EPTI_MDS_AUTO };
module_param_cb(epti_mds, &enum_param_ops, &mds_param, 0644);
MODULE_PARM_DESC(epti_mds,
		 "MDS policy of new VMs, until their VMM sets one: off, auto (default) or clear");

static const char *const exemptions_names[] = {
	[KVM_EPTI_EXEMPTIONS_DENY] = "deny",
	[KVM_EPTI_EXEMPTIONS_ALLOW] = "allow",
};

static struct enum_param exemptions_param = {
	exemptions_names, ARRAY_SIZE(exemptions_names), KVM_EPTI_EXEMPTIONS_DENY,
};

module_param_cb(epti_exemptions, &enum_param_ops, &exemptions_param, 0644);
MODULE_PARM_DESC(epti_exemptions,
		 "Whether root in a new VM may exempt processes, until its VMM sets that: deny (default) or allow");

/* In the order of enum kvm_epti_tracking, from KVM_EPTI_TRACKING_CR3. */
static const char *const tracking_names[] = { "cr3", "cr3-target", "auto" };

static struct enum_param tracking_param = {
	tracking_names, ARRAY_SIZE(tracking_names), KVM_EPTI_TRACKING_ROOT - KVM_EPTI_TRACKING_CR3,
};

module_param_cb(epti_tracking, &enum_param_ops, &tracking_param, 0644);
MODULE_PARM_DESC(epti_tracking,
		 "Page table tracking of new VMs: auto (default), cr3-target or cr3");

static bool trampolines = true;
module_param_named(epti_trampolines, trampolines, bool, 0644);
MODULE_PARM_DESC(epti_trampolines, "Let new VMs switch views without VM exits (default: Y)");

/**
 * epti_get_params() - Read the module parameters for a new VM
 *
 * Context: No lock is required.
 * Return: A snapshot of the parameters.
 */
struct epti_params epti_get_params(void)
{
	return (struct epti_params){
		.meltdown = READ_ONCE(policy_param.value),
		.mds = READ_ONCE(mds_param.value),
		.exemptions = READ_ONCE(exemptions_param.value),
		.max_tracking_mode = KVM_EPTI_TRACKING_CR3 + READ_ONCE(tracking_param.value),
		.use_trampolines = READ_ONCE(trampolines),
	};
}

static bool host_has_eptp_switching(void)
{
	u64 functions;

	return cpu_has_vmx_vmfunc() && !rdmsrl_safe(MSR_IA32_VMX_VMFUNC, &functions) &&
	       (functions & VMX_VMFUNC_EPTP_SWITCHING);
}

static bool is_host_supported(void)
{
	return enable_ept && enable_unrestricted_guest && cpu_has_virtual_nmis() &&
	       kvm_epti_views_supported() && cpu_has_vmx_ept_execute_only() &&
	       (vmcs_config.cpu_based_2nd_exec_ctrl & SECONDARY_EXEC_DESC) &&
	       (__rdmsr(MSR_IA32_VMX_PROCBASED_CTLS) >> 32 & CPU_BASED_MONITOR_TRAP_FLAG) &&
	       host_has_eptp_switching();
}

static bool host_has_mbec(void)
{
	return cpu_has_secondary_exec_ctrls() &&
	       __rdmsr(MSR_IA32_VMX_PROCBASED_CTLS2) >> 32 & SECONDARY_EXEC_MODE_BASED_EPT_EXEC;
}

/**
 * epti_get_host_features() - Get the host's vulnerabilities and features
 *
 * Context: No lock is required.
 * Return: A mask of KVM_EPTI_HOST_* bits.
 */
int epti_get_host_features(void)
{
	return KVM_EPTI_HOST_IOCTLS | KVM_EPTI_HOST_OFFLOAD | KVM_EPTI_HOST_EXEMPTIONS |
	       (boot_cpu_has_bug(X86_BUG_CPU_MELTDOWN) ? KVM_EPTI_HOST_AFFECTED : 0) |
	       (is_host_supported() ? KVM_EPTI_HOST_SUPPORTED : 0) |
	       (host_has_eptp_switching() ? KVM_EPTI_HOST_VMFUNC : 0) |
	       (host_has_mbec() ? KVM_EPTI_HOST_MBEC : 0) |
	       (boot_cpu_has_bug(X86_BUG_MDS) ? KVM_EPTI_HOST_MDS_AFFECTED : 0) |
	       (boot_cpu_has(X86_FEATURE_MD_CLEAR) ? KVM_EPTI_HOST_MD_CLEAR : 0) |
	       (boot_cpu_has(X86_FEATURE_HYPERVISOR) ? KVM_EPTI_HOST_NESTED : 0);
}

/**
 * epti_vm_supported() - Check whether a VM can have views
 * @kvm: the VM
 *
 * Context: No lock is required.
 * Return: %true if the host has the required features and @kvm has the default VM type.
 */
bool epti_vm_supported(struct kvm *kvm)
{
	return is_host_supported() && kvm->arch.vm_type == KVM_X86_DEFAULT_VM;
}
