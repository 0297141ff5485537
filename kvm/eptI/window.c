// SPDX-License-Identifier: GPL-2.0
/*
 * The window: the guest-physical range that holds EPTI's private pages.  If a memslot
 * or a device appears there, EPTI restarts with another window.
 */
#include "epti.h"
#include "frames.h"
#include "vm.h"
#include "window.h"

/**
 * epti_init_window() - Initialize a VM without a window
 * @vm: the VM's state
 *
 * Context: VM creation, or the caller holds kvm->lock.
 */
void epti_init_window(struct epti_vm *vm)
{
	vm->window.base_gfn = EPTI_NO_WINDOW;
}

/**
 * epti_window_is_free() - Check a window against the memslots
 * @vm: the VM's state
 * @window_gfn: the window's first frame
 *
 * Context: The caller holds vm->lock.
 * Return: %true if no memslot overlaps the window.
 */
bool epti_window_is_free(struct epti_vm *vm, gfn_t window_gfn)
{
	struct kvm_memslot_iter iter;

	lockdep_assert_held(&vm->lock);

	kvm_for_each_memslot_in_gfn_range(&iter, kvm_memslots(vm->kvm), window_gfn,
					  window_gfn + EPTI_WINDOW_PAGES)
		return false;
	return true;
}

/**
 * epti_find_window() - Find a range with no memslot and no known device
 * @vm: the VM's state
 *
 * RAM grows from the bottom of the address space, and firmware puts 64-bit BARs just
 * above it or in the top quarter.  So the search descends from that quarter, and tests
 * the quarter last.  The search skips the first range, which holds the 32-bit BARs.
 *
 * Context: The caller holds vm->lock.
 * Return: The range's first frame, or EPTI_NO_WINDOW.
 */
gfn_t epti_find_window(struct epti_vm *vm)
{
	unsigned int address_bits = min_t(unsigned int, kvm_host.maxphyaddr,
					  EPTI_WINDOW_ADDRESS_BITS);
	unsigned int nr_windows = BIT_ULL(address_bits - PAGE_SHIFT) / EPTI_WINDOW_PAGES;
	unsigned int top_quarter = nr_windows - nr_windows / 4, i, index;

	lockdep_assert_held(&vm->lock);

	for (i = 1; i < nr_windows; i++) {
		index = i < top_quarter ? top_quarter - i : i;
		if (!test_bit(index, vm->window.has_device) &&
		    epti_window_is_free(vm, (gfn_t)index * EPTI_WINDOW_PAGES))
			return (gfn_t)index * EPTI_WINDOW_PAGES;
	}

	/* The next kernel may put its devices elsewhere. */
	bitmap_zero(vm->window.has_device, EPTI_MAX_WINDOWS);
	return EPTI_NO_WINDOW;
}

/**
 * epti_configure_views() - Set the views' window and execute control
 * @vm: the VM's state
 * @exec_control: how the kernel view restricts execution
 * @window_gfn: the window's first frame
 *
 * Call only directly after epti_reset_state(), which removes every override and forces
 * every vCPU out of guest mode.
 *
 * Context: The caller holds vm->lock.
 */
void epti_configure_views(struct epti_vm *vm, enum epti_exec_control exec_control,
			  gfn_t window_gfn)
{
	lockdep_assert_held(&vm->lock);
	WARN_ON_ONCE(epti_has_frames(vm));

	if (exec_control == vm->window.exec_control && window_gfn == vm->window.base_gfn)
		return;

	kvm_epti_configure_views(vm->kvm, exec_control != EPTI_EXEC_GRANTS, window_gfn,
				 EPTI_WINDOW_PAGES);
	vm->window.exec_control = exec_control;
	WRITE_ONCE(vm->window.base_gfn, window_gfn);
	vm->window.generation++;
}

/**
 * epti_relocate_window() - Record a guest device in the window, and request a restart
 * @vm: the VM's state
 *
 * epti_find_window() then skips the current range.
 *
 * Context: The caller holds vm->lock.
 */
void epti_relocate_window(struct epti_vm *vm)
{
	lockdep_assert_held(&vm->lock);

	if (!epti_has_window(vm))
		return;

	__set_bit(vm->window.base_gfn / EPTI_WINDOW_PAGES, vm->window.has_device);
	epti_request_restart(vm);
}

/**
 * epti_walk_enters_window() - Check whether a guest page walk ends in the window
 * @vm: the VM's state
 * @walk: the page walk
 *
 * Context: The caller holds vm->lock.
 * Return: %true if the last entry of @walk references a page or a table in the window.
 */
bool epti_walk_enters_window(struct epti_vm *vm, const struct epti_walk *walk)
{
	u64 entry = walk->depth ? walk->entry[walk->depth - 1] : 0;

	lockdep_assert_held(&vm->lock);

	return (entry & EPTI_PTE_PRESENT) && epti_in_window(vm, epti_get_entry_gfn(entry));
}
