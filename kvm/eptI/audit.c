// SPDX-License-Identifier: GPL-2.0
/*
 * The audit: the list of what a VM exposes, and the comparison of EPTI's state with
 * guest memory, which DMA and the VMM write without using a view.
 */
#include <linux/debugfs.h>
#include <linux/kthread.h>
#include <linux/sched/mm.h>
#include <linux/seq_file.h>

#include "epti.h"
#include "audit.h"
#include "frame_ring.h"
#include "lock.h"
#include "shadow.h"
#include "status.h"
#include "tracking.h"
#include "trampolines.h"
#include "vm.h"
#include "walk_deps.h"

static bool guest_memory_valid(struct epti_vm *vm)
{
	lockdep_assert_held(&vm->lock);

	return !epti_has_window(vm) || READ_ONCE(vm->requests.restart) ||
	       (epti_tracked_pml4s_valid(vm) && epti_walk_deps_valid(vm) &&
		epti_checksums_valid(vm));
}

/**
 * epti_recheck_guest_memory() - Request a restart if guest memory has changed without a
 *	VM exit
 * @vm: the VM's state
 *
 * Call on a vCPU thread: only its allocations are charged to the VM.  After the VMM has
 * loaded a snapshot, an exempt process's PML4 may be another's, even with the same content.
 *
 * Context: The caller holds vm->lock.
 */
void epti_recheck_guest_memory(struct epti_vm *vm)
{
	lockdep_assert_held(&vm->lock);

	epti_clear_ring(vm, EPTI_RING_EXEMPT);

	if (!guest_memory_valid(vm)) {
		epti_count_repair(vm);
		epti_request_restart(vm);
	}
}

/*
 * No signal can interrupt a worker's wait for a page that the VMM has to supply.  So
 * the worker disables page faults, and defers a mismatch or an absent page to a vCPU.
 */
static void check_without_faults(struct epti_vm *vm)
{
	/*
	 * The lock holder may be waiting for such a page.  A killable wait is not
	 * reported as a hang.
	 */
	if (mutex_lock_killable(&vm->lock))
		return;

	pagefault_disable();
	if (!guest_memory_valid(vm)) {
		epti_request_recheck(vm);
		epti_request_sync(vm);
	}
	pagefault_enable();

	if (vm->state.phase == EPTI_ACTIVE || vm->status.reason == KVM_EPTI_REASON_GUEST_KPTI) {
		/* Revalidation needs a VM exit, and a tickless host CPU may cause none. */
		kvm_make_all_cpus_request(vm->kvm, KVM_REQ_OUTSIDE_GUEST_MODE);
		epti_schedule_audit(vm);
	}
	epti_unlock(vm);
}

static void run_audit(struct work_struct *work)
{
	struct epti_vm *vm = container_of(to_delayed_work(work), struct epti_vm, audit.work);
	struct mm_struct *mm = vm->kvm->mm;
	int srcu_index;

	if (!mmget_not_zero(mm))
		return;

	kthread_use_mm(mm);
	srcu_index = srcu_read_lock(&vm->kvm->srcu);
	check_without_faults(vm);
	srcu_read_unlock(&vm->kvm->srcu, srcu_index);
	kthread_unuse_mm(mm);
	mmput(mm);
}

static void show_exposure(void *file, u64 va, enum epti_exposure exposure)
{
	static const char *const exposure_names[] = {
		[EPTI_EXPOSED_STUBS] = "stubs",
		[EPTI_EXPOSED_ENTRY_AREA] = "slot",
		[EPTI_EXPOSED_SHADOW_IDT] = "shadow-idt",
		[EPTI_EXPOSED_SHADOW_TSS] = "shadow-tss",
		[EPTI_EXPOSED_GDT] = "gdt",
		[EPTI_EXPOSED_LDT_COPY] = "ldt-copy",
		[EPTI_EXPOSED_USER_PAGE] = "user-page",
	};

	seq_printf(file, "translates %#llx %s\n", va, exposure_names[exposure]);
}

static void show_executable_frames(struct seq_file *file, struct epti_vm *vm)
{
	struct epti_frame *frame;
	unsigned long gfn;

	if (vm->window.exec_control == EPTI_EXEC_MBEC)
		seq_puts(file, "executable all supervisor-only\n");

	xa_for_each(&vm->frames.by_gfn, gfn, frame) {
		const char *kind = NULL;

		if (frame->patched)
			kind = "patched";
		else if (frame->page[EPTI_VIEW_KERNEL])
			kind = frame->access[EPTI_VIEW_KERNEL] & EPTI_X ? "stubs" : NULL;
		else if (frame->exec_allowed)
			kind = "granted";

		if (kind)
			seq_printf(file, "executable %#llx %s\n", gfn_to_gpa(gfn), kind);
	}
}

static void show_exemptions(struct seq_file *file, struct epti_vm *vm)
{
	struct epti_frame *frame;
	unsigned long gfn;

	if (vm->status.exemptions_used)
		seq_puts(file, "translates all exempt-processes\n");

	xa_for_each(&vm->frames.by_gfn, gfn, frame) {
		if (frame->rings & BIT(EPTI_RING_EXEMPT))
			seq_printf(file, "exempt %#llx\n", gfn_to_gpa(gfn));
	}
}

static int audit_show(struct seq_file *file, void *unused)
{
	struct epti_vm *vm = file->private;

	/* Not epti_lock(): killing the reader would not make the holder release the lock. */
	if (mutex_lock_killable(&vm->lock))
		return -EINTR;

	seq_printf(file, "repairs %llu\n", vm->kvm->stat.epti_repairs);
	if (vm->state.phase == EPTI_ACTIVE) {
		show_exemptions(file, vm);
		epti_list_exposures(vm, show_exposure, file);
		show_executable_frames(file, vm);
	} else {
		seq_puts(file, "translates all unprotected\n");
	}

	epti_unlock(vm);
	return 0;
}

static int audit_open(struct inode *inode, struct file *file)
{
	struct epti_vm *vm = inode->i_private;

	mod_delayed_work(system_unbound_wq, &vm->audit.work, 0);
	flush_work(&vm->audit.work.work);
	return single_open(file, audit_show, vm);
}

static const struct file_operations audit_fops = {
	.owner = THIS_MODULE,
	.open = audit_open,
	.read = seq_read,
	.llseek = seq_lseek,
	.release = single_release,
};

/**
 * epti_init_audit() - Initialize a VM's audit work
 * @vm: the VM's state
 *
 * Context: VM creation, or the caller holds kvm->lock.
 */
void epti_init_audit(struct epti_vm *vm)
{
	INIT_DELAYED_WORK(&vm->audit.work, run_audit);
}

/**
 * epti_create_audit_file() - Create the debugfs file epti_audit, unless it exists
 * @vm: the VM's state
 *
 * KVM creates the VM's debugfs directory after the VM, and removes it with its files
 * before it destroys the vCPUs.
 *
 * Context: May take vm->lock.
 */
void epti_create_audit_file(struct epti_vm *vm)
{
	guard(epti_vm)(vm);

	if (!vm->audit.file)
		vm->audit.file = debugfs_create_file("epti_audit", 0444, vm->kvm->debugfs_dentry,
						     vm, &audit_fops);
}

/**
 * epti_cancel_audit() - Cancel the audit work, and wait for it
 * @vm: the VM's state
 *
 * Context: The caller must not hold vm->lock.  May sleep.
 */
void epti_cancel_audit(struct epti_vm *vm)
{
	cancel_delayed_work_sync(&vm->audit.work);
}
