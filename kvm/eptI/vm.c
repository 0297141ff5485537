// SPDX-License-Identifier: GPL-2.0
/* Requests to a VM's vCPUs, access to guest memory, and the tracepoint definitions. */
#include "epti.h"
#include "vm.h"

#define CREATE_TRACE_POINTS
#include "trace.h"

#define AUDIT_INTERVAL	(2 * HZ)

/**
 * epti_request_sync() - Force every vCPU out of guest mode
 * @vm: the VM's state
 *
 * No vCPU enters the guest again before it has taken vm->lock.
 *
 * Context: No lock is required.
 */
void epti_request_sync(struct epti_vm *vm)
{
	kvm_make_all_cpus_request(vm->kvm, KVM_REQ_EPTI_SYNC);
}

/**
 * epti_request_restart() - Request a reset of all guest state before any vCPU runs
 *	again
 * @vm: the VM's state
 *
 * Context: No lock is required.
 */
void epti_request_restart(struct epti_vm *vm)
{
	WRITE_ONCE(vm->requests.restart, true);
	epti_request_sync(vm);
}

/**
 * epti_consume_restart() - Test and clear the restart request
 * @vm: the VM's state
 *
 * Context: The caller holds vm->lock.
 * Return: %true if a restart was requested.
 */
bool epti_consume_restart(struct epti_vm *vm)
{
	lockdep_assert_held(&vm->lock);

	return xchg(&vm->requests.restart, false);
}

/**
 * epti_request_recheck() - Request a check of guest memory at the next synchronization
 * @vm: the VM's state
 *
 * Context: No lock is required.
 */
void epti_request_recheck(struct epti_vm *vm)
{
	WRITE_ONCE(vm->requests.recheck, true);
}

/**
 * epti_consume_recheck() - Test and clear the recheck request
 * @vm: the VM's state
 *
 * Context: The caller holds vm->lock.
 * Return: %true if a recheck was requested.
 */
bool epti_consume_recheck(struct epti_vm *vm)
{
	lockdep_assert_held(&vm->lock);

	return xchg(&vm->requests.recheck, false);
}

/**
 * epti_record_oom() - Record an allocation failure
 * @vm: the VM's state
 *
 * The caller only has to return: no vCPU runs on incomplete views, and KVM_RUN fails
 * with -ENOMEM.
 *
 * Context: The caller holds vm->lock.
 */
void epti_record_oom(struct epti_vm *vm)
{
	lockdep_assert_held(&vm->lock);

	vm->requests.out_of_memory = true;
	epti_request_restart(vm);
}

/**
 * epti_consume_oom() - Test and clear the record of an allocation failure
 * @vm: the VM's state
 *
 * Context: The caller holds vm->lock.
 * Return: %true if an allocation failed.
 */
bool epti_consume_oom(struct epti_vm *vm)
{
	bool out_of_memory = vm->requests.out_of_memory;

	lockdep_assert_held(&vm->lock);

	vm->requests.out_of_memory = false;
	return out_of_memory;
}

/**
 * epti_schedule_audit() - Queue the periodic audit, unless it is queued already
 * @vm: the VM's state
 *
 * Context: No lock is required.
 */
void epti_schedule_audit(struct epti_vm *vm)
{
	queue_delayed_work(system_unbound_wq, &vm->audit.work, AUDIT_INTERVAL);
}

static bool read_guest(void *kvm, u64 gpa, void *buffer, size_t length)
{
	/* The guest controls the duration of a search, up to its budget. */
	cond_resched();
	return !kvm_read_guest(kvm, gpa, buffer, length);
}

/**
 * epti_get_physical_space() - Get an accessor for guest-physical memory
 * @vm: the VM's state
 *
 * Context: No lock is required.
 * Return: An address space with no CR3.  Reading it requires kvm->srcu.
 */
struct epti_addr_space epti_get_physical_space(struct epti_vm *vm)
{
	return (struct epti_addr_space){ .read = read_guest, .guest = vm->kvm };
}

static enum epti_paging get_paging_mode(struct kvm_vcpu *vcpu)
{
	if (is_long_mode(vcpu))
		return epti_has_four_levels(vcpu) ? EPTI_PAGING_4LEVEL : EPTI_PAGING_5LEVEL;
	return is_pae(vcpu) ? EPTI_PAGING_PAE : EPTI_PAGING_32BIT;
}

/**
 * epti_get_addr_space() - Get a vCPU's current address space
 * @vcpu: the vCPU
 *
 * Context: @vcpu must be loaded.
 * Return: The address space.  Reading it requires kvm->srcu.
 */
struct epti_addr_space epti_get_addr_space(struct kvm_vcpu *vcpu)
{
	return (struct epti_addr_space){
		.read = read_guest, .guest = vcpu->kvm,
		.cr3 = kvm_read_cr3(vcpu), .paging = get_paging_mode(vcpu),
	};
}
