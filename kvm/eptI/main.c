// SPDX-License-Identifier: GPL-2.0
/* Allocation and release of the per-VM and per-vCPU state. */
#include <linux/module.h>

#include "epti.h"
#include "audit.h"
#include "frames.h"
#include "lock.h"
#include "main.h"
#include "params.h"
#include "state.h"
#include "status.h"
#include "tracking.h"
#include "vm.h"
#include "walk_deps.h"
#include "window.h"

MODULE_VERSION("0.1.0");

/* The host's kernel image is compiled with these offsets, so they must not change. */
static_assert(offsetof(struct kvm_vcpu, epti) > offsetof(struct kvm_vcpu, stat));
static_assert(offsetof(struct kvm_vcpu_stat, epti_exits) >
	      offsetof(struct kvm_vcpu_stat, signal_exits));

static struct epti_vm *create_vm(struct kvm *kvm)
{
	struct epti_vm *vm = kvzalloc(sizeof(*vm), GFP_KERNEL_ACCOUNT);
	struct epti_params params = epti_get_params();

	if (!vm)
		return NULL;

	vm->kvm = kvm;
	vm->max_tracking_mode = params.max_tracking_mode;
	vm->use_trampolines = params.use_trampolines;
	vm->supported = epti_vm_supported(kvm);
	mutex_init(&vm->lock);
	epti_init_frames(vm);
	epti_init_window(vm);
	epti_init_walk_deps(vm);
	epti_init_tracking(vm);
	epti_init_audit(vm);
	return vm;
}

static int attach_vcpu(struct epti_vm *vm, struct kvm_vcpu *vcpu)
{
	struct epti_vcpu *epti = kzalloc(sizeof(*epti), GFP_KERNEL_ACCOUNT);

	if (!epti)
		return -ENOMEM;

	/* The list's other entries stay zero, which makes VMFUNC exit. */
	epti->eptp_list = (u64 *)get_zeroed_page(GFP_KERNEL_ACCOUNT);
	if (!epti->eptp_list) {
		kfree(epti);
		return -ENOMEM;
	}

	epti->vm = vm;
	to_vmx(vcpu)->epti = epti;
	kvm_epti_init_spare_roots(vcpu);
	return 0;
}

static void detach_vcpu(struct kvm_vcpu *vcpu)
{
	struct epti_vcpu *epti = to_epti(vcpu);

	if (epti)
		free_page((unsigned long)epti->eptp_list);
	kfree(epti);
	to_vmx(vcpu)->epti = NULL;
}

/**
 * epti_attach_vm() - Allocate the state of a VM and its vCPUs
 * @kvm: the VM
 *
 * The vCPUs may be running, and ignore the state until epti_request_sync().  It is
 * freed with the VM.
 *
 * Context: The caller holds kvm->lock, or is creating the VM.
 * Return: The state, or ERR_PTR() of -EBUSY while a vCPU is being created, or of
 *	   -ENOMEM.
 */
struct epti_vm *epti_attach_vm(struct kvm *kvm)
{
	struct kvm_vcpu *vcpu;
	struct epti_vm *vm;
	unsigned long i;

	epti_assert_policy_locked(kvm);

	/* A partially created vCPU would be missed, both here and by epti_vcpu_create(). */
	if (kvm->created_vcpus != atomic_read(&kvm->online_vcpus))
		return ERR_PTR(-EBUSY);

	vm = create_vm(kvm);
	if (!vm)
		return ERR_PTR(-ENOMEM);

	kvm_for_each_vcpu(i, vcpu, kvm) {
		if (attach_vcpu(vm, vcpu))
			goto detach;
	}

	/* Create the views last: they can be destroyed only when no vCPU can run. */
	if (vm->supported && kvm_epti_create_views(kvm))
		goto detach;

	if (kvm->created_vcpus)
		epti_create_audit_file(vm);
	static_branch_inc(&kvm_epti_in_use);
	/* Pairs with epti_enforce_offload(), which does not hold kvm->lock. */
	smp_store_release(&to_kvm_vmx(kvm)->epti, vm);
	return vm;

detach:
	kvm_for_each_vcpu(i, vcpu, kvm)
		detach_vcpu(vcpu);
	kvfree(vm);
	return ERR_PTR(-ENOMEM);
}

/**
 * epti_vm_destroy() - Free a VM's state
 * @kvm: the VM
 *
 * Context: VM destruction.
 */
void epti_vm_destroy(struct kvm *kvm)
{
	struct epti_vm *vm = to_kvm_vmx(kvm)->epti;

	if (vm) {
		epti_cancel_audit(vm);
		scoped_guard(epti_vm, vm)
			epti_reset_state(vm);
		if (vm->supported)
			kvm_epti_destroy_views(kvm);
		epti_destroy_frames(vm);
		kvfree(vm);
		static_branch_dec(&kvm_epti_in_use);
	}
	epti_destroy_log(kvm);
}

/**
 * epti_vcpu_create() - Allocate a new vCPU's state, if its VM has EPTI state
 * @vcpu: the vCPU
 *
 * Context: May take vm->lock.
 * Return: 0, or -ENOMEM.
 */
int epti_vcpu_create(struct kvm_vcpu *vcpu)
{
	struct epti_vm *vm = to_kvm_vmx(vcpu->kvm)->epti;

	if (!vm)
		return 0;
	if (attach_vcpu(vm, vcpu))
		return -ENOMEM;

	kvm_make_request(KVM_REQ_EPTI_SYNC, vcpu);
	epti_create_audit_file(vm);
	return 0;
}

/**
 * epti_vcpu_free() - Free a vCPU's state
 * @vcpu: the vCPU
 *
 * Context: The caller must not hold vm->lock.  May sleep.
 */
void epti_vcpu_free(struct kvm_vcpu *vcpu)
{
	/* The audit kicks vCPUs, and they are destroyed before the VM is. */
	if (to_epti(vcpu) && !refcount_read(&vcpu->kvm->users_count))
		epti_cancel_audit(to_epti_vm(vcpu));

	detach_vcpu(vcpu);
}
