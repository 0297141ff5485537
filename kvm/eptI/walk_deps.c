// SPDX-License-Identifier: GPL-2.0
/*
 * Walk dependencies.  Each ties an exec grant, or the shadow state, to the page walk
 * that it was derived from.  The walk's tables are write-tracked, and the dependency is
 * invalidated before one of its entries changes.  Write-tracking the target frame is
 * insufficient, because DMA refills freed frames.
 */
#include "epti.h"
#include "frames.h"
#include "guest.h"
#include "guest_linux.h"
#include "vm.h"
#include "walk_deps.h"
#include "window.h"
#include "trace.h"

/* Enough for exec grants on 64 MiB of kernel text. */
#define MAX_WALK_DEPS	16384

struct walk_dep {
	struct list_head link;
	gfn_t exec_gfn;		/* the granted frame, or EPTI_NO_GFN for the shadow state */
	bool writable;
	u8 first_depth, depth;
	gpa_t entry_gpa[EPTI_LEVELS];
	u64 entry[EPTI_LEVELS];
};

/**
 * epti_init_walk_deps() - Initialize a VM's list of walk dependencies
 * @vm: the VM's state
 *
 * Context: VM creation, or the caller holds kvm->lock.
 */
void epti_init_walk_deps(struct epti_vm *vm)
{
	INIT_LIST_HEAD(&vm->walk_deps.list);
}

static void remove_dep(struct epti_vm *vm, struct walk_dep *dep)
{
	struct epti_frame *frame = epti_find_frame(vm, dep->exec_gfn);
	int depth;

	if (frame) {
		frame->exec_allowed = false;
		frame->exec_writable = false;
		epti_update_frame(vm, frame);
	}

	for (depth = dep->first_depth; depth < dep->depth; depth++) {
		frame = epti_find_frame(vm, gpa_to_gfn(dep->entry_gpa[depth]));
		frame->walk_dep_count--;
		epti_update_frame(vm, frame);
	}

	list_del(&dep->link);
	vm->walk_deps.count--;
	kfree(dep);
}

static bool dep_valid(struct epti_vm *vm, const struct walk_dep *dep)
{
	int depth;
	u64 entry;

	for (depth = dep->first_depth; depth < dep->depth; depth++) {
		if (kvm_read_guest(vm->kvm, dep->entry_gpa[depth], &entry, sizeof(entry)) ||
		    ((dep->entry[depth] ^ entry) & EPTI_WALK_DEP_BITS))
			return false;
	}
	return true;
}

/**
 * epti_walk_deps_valid() - Compare every walk dependency with guest memory
 * @vm: the VM's state
 *
 * Context: The caller holds vm->lock.
 * Return: %true if no entry has changed.
 */
bool epti_walk_deps_valid(struct epti_vm *vm)
{
	struct walk_dep *dep;

	lockdep_assert_held(&vm->lock);

	list_for_each_entry(dep, &vm->walk_deps.list, link) {
		if (!dep_valid(vm, dep))
			return false;
	}
	return true;
}

/* Revoke the oldest exec grant.  A process can make the kernel run any amount of JIT code. */
static bool evict_grant(struct epti_vm *vm)
{
	struct walk_dep *dep;

	list_for_each_entry_reverse(dep, &vm->walk_deps.list, link) {
		if (dep->exec_gfn != EPTI_NO_GFN) {
			remove_dep(vm, dep);
			return true;
		}
	}
	return false;
}

/*
 * Add a dependency on @walk, which translates @va.  Returns NULL if the walk changed
 * before its tables were write-tracked.
 */
static struct walk_dep *add_dep(struct kvm_vcpu *vcpu, u64 va, const struct epti_walk *walk)
{
	struct epti_vm *vm = to_epti_vm(vcpu);
	struct epti_frame *frame;
	struct walk_dep *dep;

	if (vm->walk_deps.count == MAX_WALK_DEPS && !evict_grant(vm)) {
		epti_request_restart(vm);
		return NULL;
	}

	dep = kzalloc(sizeof(*dep), GFP_KERNEL_ACCOUNT);
	if (!dep) {
		epti_record_oom(vm);
		return NULL;
	}
	dep->exec_gfn = EPTI_NO_GFN;
	dep->writable = walk->writable;
	memcpy(dep->entry_gpa, walk->entry_gpa, sizeof(dep->entry_gpa));
	memcpy(dep->entry, walk->entry, sizeof(dep->entry));
	list_add(&dep->link, &vm->walk_deps.list);
	vm->walk_deps.count++;

	/*
	 * Skip the per-process PML4 if the L3 table is hidden: release_l3() invalidates
	 * the walk.  A clearing stub depends on no PML4, because its fetch faults exit.
	 */
	frame = epti_find_frame(vm, epti_get_entry_gfn(walk->entry[0]));
	dep->first_depth = walk->depth && epti_in_upper_half(va) &&
			   ((frame && frame->l3_refcount) || vm->state.phase == EPTI_CLEARING);

	for (dep->depth = dep->first_depth; dep->depth < walk->depth; dep->depth++) {
		frame = epti_get_frame(vm, gpa_to_gfn(dep->entry_gpa[dep->depth]));
		if (!frame)
			return NULL;
		frame->walk_dep_count++;
		epti_update_frame(vm, frame);
	}

	if (dep_valid(vm, dep))
		return dep;

	remove_dep(vm, dep);
	return NULL;
}

/**
 * epti_add_walk_dep() - Make the shadow state depend on a page walk
 * @vcpu: the vCPU
 * @va: the guest-virtual address
 * @walk: the page walk, which need not translate @va
 *
 * Context: The caller holds vm->lock.  @vcpu must be loaded.
 * Return: %true if the walk is unchanged and the dependency was added.
 */
bool epti_add_walk_dep(struct kvm_vcpu *vcpu, u64 va, const struct epti_walk *walk)
{
	lockdep_assert_held(&to_epti_vm(vcpu)->lock);

	return add_dep(vcpu, va, walk);
}

/**
 * epti_add_shadow_dep() - Translate an address, and make the shadow state depend on the
 *	walk
 * @vcpu: the vCPU
 * @va: the guest-virtual address
 * @walk: receives the page walk
 *
 * Context: The caller holds vm->lock.  @vcpu must be loaded.
 * Return: %true if @va translates and the dependency was added.
 */
bool epti_add_shadow_dep(struct kvm_vcpu *vcpu, u64 va, struct epti_walk *walk)
{
	struct epti_addr_space space = epti_get_addr_space(vcpu);

	lockdep_assert_held(&to_epti_vm(vcpu)->lock);

	return epti_walk(&space, va, walk) && add_dep(vcpu, va, walk);
}

/**
 * epti_grant_exec() - Make a frame executable in the kernel view
 * @vcpu: the vCPU
 * @va: the guest-virtual address
 * @walk: the page walk
 *
 * The grant lasts while @walk is unchanged.  With MBEC, no grant is needed.
 *
 * A kernel that maps code writable may also free it and leave it mapped, as Linux
 * before 2.6.38 does with its init text.  A write to the frame revokes such a grant.
 *
 * Context: The caller holds vm->lock.  @vcpu must be loaded.
 */
void epti_grant_exec(struct kvm_vcpu *vcpu, u64 va, const struct epti_walk *walk)
{
	struct epti_vm *vm = to_epti_vm(vcpu);
	struct epti_frame *frame;
	struct walk_dep *dep;

	lockdep_assert_held(&vm->lock);

	frame = epti_find_frame(vm, gpa_to_gfn(walk->gpa));
	if (vm->window.exec_control != EPTI_EXEC_GRANTS || (frame && frame->exec_allowed) ||
	    epti_in_window(vm, gpa_to_gfn(walk->gpa)))
		return;

	dep = add_dep(vcpu, va, walk);
	frame = dep ? epti_get_frame(vm, gpa_to_gfn(walk->gpa)) : NULL;
	if (!frame)
		return;

	++vcpu->stat.epti_exec_grants;
	trace_kvm_epti_exec_grant(vcpu, va);

	dep->exec_gfn = frame->gfn;
	frame->exec_allowed = true;
	frame->exec_writable = walk->writable && vm->detection.user_code_ran &&
			       !epti_linux_is_module_page(vm->walk_deps.image_offset, va, walk);
	if (frame->exec_writable)
		epti_track_content(vm, frame);
	else
		epti_update_frame(vm, frame);
}

/**
 * epti_revoke_exec() - Revoke a frame's exec grant, if it has one
 * @vm: the VM's state
 * @gfn: the guest frame number
 *
 * Context: The caller holds vm->lock.
 */
void epti_revoke_exec(struct epti_vm *vm, gfn_t gfn)
{
	struct walk_dep *dep;

	lockdep_assert_held(&vm->lock);

	list_for_each_entry(dep, &vm->walk_deps.list, link) {
		if (dep->exec_gfn == gfn) {
			remove_dep(vm, dep);
			return;
		}
	}
}

/**
 * epti_revoke_writable_grants() - Revoke the exec grants of writable pages
 * @vcpu: the vCPU
 *
 * Call before the first user code runs.  Grants made until then are not write-tracked,
 * which saves a booting kernel a VM exit for each write to its text.
 *
 * Context: The caller holds vm->lock.  @vcpu must be loaded.
 */
void epti_revoke_writable_grants(struct kvm_vcpu *vcpu)
{
	struct epti_addr_space space = epti_get_addr_space(vcpu);
	u64 entry_point = epti_get_entry_point(vcpu);
	struct epti_vm *vm = to_epti_vm(vcpu);
	struct walk_dep *dep, *next;

	lockdep_assert_held(&vm->lock);

	vm->walk_deps.image_offset = epti_linux_get_image_offset(&space, entry_point);

	list_for_each_entry_safe(dep, next, &vm->walk_deps.list, link) {
		if (dep->exec_gfn != EPTI_NO_GFN && dep->writable)
			remove_dep(vm, dep);
	}
}

static bool depends_on(const struct walk_dep *dep, gpa_t start, u64 length)
{
	int depth;

	for (depth = dep->first_depth; depth < dep->depth; depth++) {
		if (dep->entry_gpa[depth] - start < length)
			return true;
	}
	return false;
}

/**
 * epti_revoke_dependent_grants() - Revoke the exec grants that depend on a range of
 *	entries
 * @vm: the VM's state
 * @start: the guest-physical start of the range
 * @length: the length in bytes
 *
 * Context: The caller holds vm->lock.
 * Return: %true if the shadow state depends on the range too.
 */
bool epti_revoke_dependent_grants(struct epti_vm *vm, gpa_t start, u64 length)
{
	bool shadow_depends = false;
	struct walk_dep *dep, *next;

	lockdep_assert_held(&vm->lock);

	list_for_each_entry_safe(dep, next, &vm->walk_deps.list, link) {
		if (!depends_on(dep, start, length))
			continue;
		if (dep->exec_gfn == EPTI_NO_GFN)
			shadow_depends = true;
		else
			remove_dep(vm, dep);
	}
	return shadow_depends;
}

/**
 * epti_remove_all_deps() - Remove every walk dependency and exec grant
 * @vm: the VM's state
 *
 * Context: The caller holds vm->lock.
 */
void epti_remove_all_deps(struct epti_vm *vm)
{
	struct walk_dep *dep, *next;

	lockdep_assert_held(&vm->lock);

	list_for_each_entry_safe(dep, next, &vm->walk_deps.list, link)
		remove_dep(vm, dep);
}

/**
 * epti_remove_shadow_deps() - Remove the shadow state's walk dependencies
 * @vm: the VM's state
 *
 * Context: The caller holds vm->lock.
 */
void epti_remove_shadow_deps(struct epti_vm *vm)
{
	struct walk_dep *dep, *next;

	lockdep_assert_held(&vm->lock);

	list_for_each_entry_safe(dep, next, &vm->walk_deps.list, link) {
		if (dep->exec_gfn == EPTI_NO_GFN)
			remove_dep(vm, dep);
	}
}
