/* SPDX-License-Identifier: GPL-2.0 */
/*
 * EPTI's state in kvm-intel.ko.
 *
 * Layers: the Makefile lists the objects in the order of their calls.
 *
 * Ownership: each part of the state names the component that writes it.  Other
 * components may read it, and change it only through the owner's functions.  The
 * exception is bulk reinitialization: epti_zap_shadow_state() zeroes every part marked
 * "shadow state", a frame's through epti_zap_shadow_frames(), and epti_reset_state()
 * resets struct epti_detection.
 *
 * Locking: vm->lock protects struct epti_vm and each vCPU's shadow state.  It nests
 * inside kvm->lock and kvm->srcu, and outside kvm->mmu_lock.  The VM entry and exit paths
 * read some fields without it.  A writer of those fields calls epti_request_sync() first,
 * after which no vCPU enters the guest before it has taken the lock.  KVM_SET_EPTI_CONFIG
 * also holds kvm->lock.  The rest of struct epti_vcpu belongs to the thread that has the
 * vCPU loaded, unless a field's comment specifies otherwise.  Functions that access guest
 * memory may sleep, and require kvm->srcu.
 */
#ifndef __KVM_EPTI_H
#define __KVM_EPTI_H

#include <linux/bitfield.h>
#include <linux/kvm_host.h>

#include "../smm.h"
#include "../vmx/vmx.h"
#include "../vmx/x86_ops.h"
#include "../x86.h"
#include "abi.h"
#include "areas.h"
#include "rate_limit.h"
#include "stubs.h"
#include "views.h"
#include "vmx_hooks.h"

/*
 * EPTI's private pages are in the window, a guest-physical range that no memslot
 * covers.  Its first GiB holds the guard frame, which no view maps, then the shadow
 * tables, the LDT copies, an alias of each entry area, and the stubs.  The rest holds
 * entry areas.
 */
#define EPTI_GIB_PAGES		KVM_PAGES_PER_HPAGE(PG_LEVEL_1G)
#define EPTI_WINDOW_GIBS	16
#define EPTI_WINDOW_PAGES	(EPTI_WINDOW_GIBS * EPTI_GIB_PAGES)
#define EPTI_AREA_GIBS		(EPTI_WINDOW_GIBS - 1)

/* A window is aligned to its size, and lies below this many address bits. */
#define EPTI_WINDOW_ADDRESS_BITS	46
#define EPTI_MAX_WINDOWS	(BIT_ULL(EPTI_WINDOW_ADDRESS_BITS - PAGE_SHIFT) / EPTI_WINDOW_PAGES)
/* Beyond every guest-physical address. */
#define EPTI_NO_WINDOW		BIT_ULL(52)

#define EPTI_CR3_TARGETS	4
#define EPTI_CR3_MISSES		8

#define EPTI_LDT_PAGES		(SZ_64K / PAGE_SIZE)

#define EPTI_RING_FRAMES	64
#define EPTI_EXEMPT_CANDIDATES	8

#define EPTI_NO_GFN		(~(gfn_t)0)

enum epti_phase {
	EPTI_DETECTING,	/* no operating system has been detected yet */
	EPTI_ACTIVE,	/* the views protect the guest */
	EPTI_CLEARING,	/* the guest has KPTI, and stubs add VERW to its exits */
	EPTI_PROBING,	/* the guest is unsupported, and its KPTI probe is pending */
	EPTI_INACTIVE,	/* no views, for vm->status.reason */
};

/* The uses of a write-tracked frame that end when the vCPUs synchronize. */
enum epti_ring_type {
	EPTI_RING_LDT,		/* a vCPU may use a copy of it */
	EPTI_RING_EXEMPT,	/* a vCPU may load it as a PML4 in the exempt view */
	EPTI_NR_RINGS,
};

/*
 * A guest frame, or one in the window, that has an override in a view.  A pointer to this
 * struct is valid until epti_unlock().
 */
struct epti_frame {
	/* frames.c */
	gfn_t gfn;
	struct list_head unused_link;
	bool has_checksum;		/* while exec_writable or is_source is set */
	u32 checksum;
	u8 access[EPTI_VIEW_USER + 1];
	struct page *page[EPTI_VIEW_USER + 1];	/* replaces the frame; shadow state */

	/* tracking.c */
	u32 l3_refcount;		/* tracked PML4 entries that reference it: hidden */
	struct epti_pml4 *pml4;		/* write-tracked */

	/* walk_deps.c */
	u32 walk_dep_count;		/* walk dependencies on this table: write-tracked */
	bool exec_allowed;		/* has an exec grant */
	bool exec_writable;		/* has a grant, is mapped writable: write-tracked */

	/* shadow.c; shadow state */
	bool is_mirrored;		/* a shadow table copies its U/S bits: write-tracked */
	u64 l3_base;			/* the first address that a shadowed L3 table maps */

	/* trampolines.c; shadow state */
	bool is_source;			/* stubs were built from its content: write-tracked */

	/* frame_ring.c; shadow state */
	u8 rings;			/* a bit for each enum epti_ring_type: write-tracked */

	/* patches.c; shadow state */
	bool patched;			/* the kernel view's page is a patched copy */
};

/* tracking.c */
struct epti_pml4 {
	struct list_head lru;
	gfn_t gfn;
	bool user_code_ran;
	bool unreadable;	/* at its last scan */
	bool is_cr3_target;		/* a vCPU may have loaded it without a VM exit */
	gfn_t *l3_gfns;		/* for each upper-half entry; EPTI_NO_GFN if not present */
};

/* vm.c */
struct epti_requests {
	bool restart, recheck;
	bool out_of_memory;
};

/* status.c */
struct epti_status {
	/* Why the VM is inactive, or why it is on the trap path. */
	enum kvm_epti_reason reason;
	bool exemptions_used;
};

/* frames.c */
struct epti_frames {
	struct xarray by_gfn;
	struct list_head unused;	/* frames without an override, until epti_unlock() */
	struct list_head vcpu_pages, shadow_pages, free_pages;
};

/* How the kernel view restricts execution. */
enum epti_exec_control {
	EPTI_EXEC_GRANTS,
	EPTI_EXEC_MBEC,
	EPTI_EXEC_UNRESTRICTED,	/* user code runs in the kernel view too, without VMFUNC */
};

/* window.c */
struct epti_window {
	gfn_t base_gfn;
	enum epti_exec_control exec_control;
	unsigned long generation;	/* counts changes of the two fields above */
	DECLARE_BITMAP(has_device, EPTI_MAX_WINDOWS);
};

/* walk_deps.c */
struct epti_walk_deps {
	struct list_head list;		/* newest first */
	unsigned int count;
	u64 image_offset;		/* see epti_linux_get_image_offset() */
};

/* shadow.c; shadow state */
struct epti_shadow {
	unsigned int nr_pages;
	unsigned int nr_fault_ranges;
	bool limit_reached;
};

/* tracking.c */
struct epti_tracking {
	enum kvm_epti_tracking mode;
	struct list_head pml4s;
	unsigned int nr_pml4s;
	gfn_t ref_pml4_gfn;
	bool ref_unsound;		/* the reference PML4 lacked a process's L3 table */
};

/* The requested policies, and the reason code of each mitigation that is disabled. */
struct epti_policy {
	enum kvm_epti_policy meltdown;
	enum kvm_epti_mds mds;
	enum kvm_epti_exemptions exemptions;
	u32 offload;		/* KVM_EPTI_OFFLOAD_* bits, which are never cleared */
	enum kvm_epti_reason meltdown_off_reason, mds_off_reason;
};

/* state.c */
struct epti_state {
	struct epti_policy policy;
	enum epti_phase phase;
	enum kvm_epti_reason reject_reason;	/* preserved by epti_deactivate() */
	bool guest_clears_buffers;			/* reset when a kernel is detected */
	bool clearing_failed;			/* preserved by epti_activate() */
	unsigned long kpti_probe_time;
};

/* trampolines.c; shadow state */
struct epti_trampolines {
	bool installed;
	bool has_slow_returns;		/* a vCPU or a kind of return cannot use the stubs */
	gfn_t l3_gfn;
	struct page *l3_copy;
	u32 l3_checksum;
	struct epti_area_layout layout;
	unsigned int nr_area_entries;
	u16 area_entries[EPTI_AREA_GIBS];
};

/* frame_ring.c; shadow state */
struct epti_frame_ring {
	gfn_t gfns[EPTI_RING_FRAMES];
	unsigned int next_index;
	struct epti_rate_limit additions;
};

/* entries.c; shadow state */
struct epti_entries {
	struct desc_ptr idt;
	bool idt_shadowed;
	struct epti_stub vectors[IDT_ENTRIES];
};

/* patches.c; shadow state */
struct epti_patches {
	unsigned int nr_exits;
	struct epti_stub exits[EPTI_MAX_SITES];
	unsigned int nr_cr3_traps;
	u64 cr3_traps[EPTI_MAX_CR3_LOADS];	/* CR3 loads that raise #UD in the kernel view */
};

/* detect.c; preserved by epti_reset_state() */
struct epti_suspension {
	unsigned long end_time, delay;	/* of the last interruption of EPTI_CLEARING */
};

/* audit.c */
struct epti_audit {
	struct delayed_work work;	/* queued by epti_schedule_audit() */
	struct dentry *file;
};

/* detect.c; reinitialized by epti_reset_state() */
struct epti_detection {
	u64 lstar;			/* of the vCPU on which the kernel was detected */
	bool user_code_ran, scanned;
	bool switches_cr3;
	bool cr3_load_ran;		/* the entry code executed a load that was trapped */
	bool kpti_unconfirmed;		/* each probed process was exempt from the guest's KPTI */
	unsigned long fast_path_time, fast_path_delay;
};

struct epti_vm {
	/* main.c; constant after epti_attach_vm() */
	struct kvm *kvm;
	enum kvm_epti_tracking max_tracking_mode;
	bool use_trampolines;
	bool supported;

	struct mutex lock;	/* see the top of this file */

	struct epti_requests requests;
	struct epti_status status;
	struct epti_frames frames;
	struct epti_window window;
	struct epti_walk_deps walk_deps;
	struct epti_shadow shadow;
	struct epti_tracking tracking;
	struct epti_state state;
	struct epti_trampolines trampolines;
	struct epti_frame_ring rings[EPTI_NR_RINGS];
	struct epti_entries entries;
	struct epti_patches patches;
	struct epti_audit audit;
	struct epti_detection detection;
	struct epti_suspension suspension;
};

/* The cause of a #UD that the guest's own text would not have raised. */
enum epti_patch_trap {
	EPTI_TRAP_NONE,
	EPTI_TRAP_IN_JUMP,	/* a jump into the middle of a site's patch */
	EPTI_TRAP_CR3_LOAD,
};

enum epti_ldt_mode {
	EPTI_LDT_GUEST,		/* the CPU uses the guest's LDT, and there is no copy */
	EPTI_LDT_STEP,		/* the CPU uses the copy for one instruction */
	EPTI_LDT_COPY,		/* the CPU uses the copy until LDTR or the LDT changes */
	EPTI_LDT_STEPPED,	/* the copy is obsolete, and was in use until the last VM exit */
	EPTI_LDT_OBSOLETE,	/* the copy is obsolete, and is still mapped */
};

/* How a vCPU's view is selected. */
enum epti_vcpu_mode {
	EPTI_MODE_ISOLATE,	/* by its privilege level, if it has views */
	EPTI_MODE_CLEAR,	/* its views are those of EPTI_CLEARING */
	EPTI_MODE_EXEMPT,	/* like EPTI_MODE_ISOLATE, unless the process is exempt */
};

/* exemption.c */
struct epti_exemption {
	u64 verified_cr3;	/* had the credential, and no CR3 load has exited since */
	u64 checked_cr3;	/* of the last check of the credential */
	bool lacks_credential;	/* the result of that check */
	unsigned long check_time;
	u64 last_miss;		/* the operand of the last CR3 load that exited */
	unsigned int isolated_loads_left;	/* that exit, outside the exempt view */
	struct epti_rate_limit exits;

	/* Operands whose PML4 is in EPTI_RING_EXEMPT, or 0. */
	u64 targets[EPTI_CR3_TARGETS];
	struct {
		gfn_t gfn;
		unsigned int count;
	} candidates[EPTI_EXEMPT_CANDIDATES];
	unsigned int next_target, next_candidate;
};

enum { EPTI_SYSCALL, EPTI_SYSENTER, EPTI_NR_SYSCALL_STUBS };

/* A vCPU's part of the shadow state. */
struct epti_vcpu_shadow {
	/* trampolines.c */
	u64 area;		/* the entry area's virtual address */
	u64 area_gs;		/* the kernel GS base that the address is derived from */
	bool area_unavailable;

	/* entries.c */
	struct page *call_page;
	struct epti_stub syscall_stubs[EPTI_NR_SYSCALL_STUBS];
	u64 tss_base;

	/* ldt.c */
	u64 *ldt_ptes;		/* the shadow PTEs of the copy, while it is mapped */

	/* user_access.c */
	u64 gdt_base;
};

struct epti_vcpu {
	/* main.c */
	struct epti_vm *vm;
	u64 *eptp_list;		/* switch.c writes its entries */

	/* vm.h */
	bool needs_sync;

	/* switch.c */
	u64 eptps[EPTI_NR_VIEWS];
	enum epti_view kernel_view;	/* EPTI_VIEW_UNPATCHED if it cannot run the exit stubs */
	bool step_requested;	/* in EPTI_MODE_CLEAR: run one instruction in the unpatched view */

	/* vcpu.c */
	enum epti_vcpu_mode mode;
	bool halted_irqs_off;	/* in guest mode, until KVM injects an event */
	bool traps_ltr;
	unsigned long views_generation;
	u64 memslot_generation;

	/* tracking.c */
	struct {
		u64 tracked;
		u64 loaded;	/* as of the last VM entry or exit; other vCPUs read it */
		u64 last_miss, misses[EPTI_CR3_MISSES], targets[EPTI_CR3_TARGETS];
		unsigned int next_miss, next_target;
	} cr3;

	/* trampolines.c */
	struct {
		struct page *page;
		u64 kernel_gs;		/* other vCPUs read it */
		bool in_kernel_gs;
	} area;

	/* entries.c */
	struct {
		bool lstar_redirected;
		u64 sysenter_eip;
	} entries;

	/* ldt.c */
	struct {
		enum epti_ldt_mode mode;
		u64 guest_base, copy_base;
		u32 limit;
		struct page *pages[EPTI_LDT_PAGES];
	} ldt;

	/* unwind.c: the stub that the last VM exit interrupted, if any. */
	struct {
		struct epti_stub stub;
		unsigned int offset;
		enum epti_patch_trap trap;
	} unwind;

	/* detect.c */
	struct {
		bool had_paging;
		unsigned long revalidation_time;
		u64 validated_cr3;
		/* The kernel's own LSTAR and GS base, while LSTAR is its nested guest's. */
		u64 saved_lstar, saved_lstar_gs;
	} detection;

	struct epti_exemption exemption;
	struct epti_vcpu_shadow shadow;
};

static inline struct epti_vcpu *to_epti(struct kvm_vcpu *vcpu)
{
	return to_vmx(vcpu)->epti;
}

static inline struct epti_vm *to_epti_vm(struct kvm_vcpu *vcpu)
{
	return to_epti(vcpu)->vm;
}

/* Whether the VM is in a phase that has a window and shadow state. */
static inline bool epti_has_window(struct epti_vm *vm)
{
	enum epti_phase phase = READ_ONCE(vm->state.phase);

	return phase == EPTI_ACTIVE || phase == EPTI_CLEARING;
}

static inline bool epti_clears_only(struct epti_vcpu *epti)
{
	return epti->mode == EPTI_MODE_CLEAR;
}

static inline bool epti_in_user_mode(struct kvm_vcpu *vcpu)
{
	return vmx_get_cpl(vcpu) == 3;
}

static inline bool epti_has_four_levels(struct kvm_vcpu *vcpu)
{
	return is_long_mode(vcpu) && !kvm_is_cr4_bit_set(vcpu, X86_CR4_LA57);
}

static inline u64 epti_get_lstar(struct kvm_vcpu *vcpu)
{
	return vmx_find_uret_msr(to_vmx(vcpu), MSR_LSTAR)->data;
}

static inline u16 epti_get_syscall_cs(struct kvm_vcpu *vcpu)
{
	return vmx_find_uret_msr(to_vmx(vcpu), MSR_STAR)->data >> 32;
}

/* Make the next VM entry call epti_load_lstar(). */
static inline void epti_reload_lstar(struct kvm_vcpu *vcpu)
{
	to_vmx(vcpu)->guest_uret_msrs_loaded = false;
}

/* An EPT violation. */
struct epti_violation {
	gfn_t gfn;
	u64 va;
	u8 access;
	bool in_walk;	/* on a page table, not on the address itself */
	bool in_event;
};

#endif
