// SPDX-License-Identifier: GPL-2.0
#define _GNU_SOURCE
#include <asm/processor-flags.h>
#include <err.h>
#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/mman.h>

#include "guest.h"
#include "vm.h"

#define MEMORY_SIZE		(2 * HUGE_PAGE_SIZE)
#define L3_ADDRESS		(SECOND_PML4_ADDRESS + PAGE_SIZE)
#define L2_ADDRESS		(L3_ADDRESS + PAGE_SIZE)
#define CODE_L1_ADDRESS		(L2_ADDRESS + PAGE_SIZE)
#define ALIAS_L1_ADDRESS	(CODE_L1_ADDRESS + PAGE_SIZE)
#define ZERO_PAGE_ADDRESS	(ALIAS_L1_ADDRESS + PAGE_SIZE)

/* Every entry is read-only and has its accessed bit set, so the CPU writes no table. */
#define PTE_KERNEL		0x21
#define PTE_USER		(PTE_KERNEL | 0x04)
#define TABLE_ENTRY_COUNT	512

/* SYSCALL, long mode enabled and active, and NX */
#define GUEST_EFER		0xd01
#define MSR_STAR		0xc0000081
#define MSR_LSTAR		0xc0000082
#define UPPER_HALF_ADDRESS	0xffffffff80000000
#define MAX_CPUID_ENTRIES	256

#define call_ioctl(fd, request, argument) \
	check_result(ioctl(fd, request, argument), #request)

static int check_result(int result, const char *request_name)
{
	if (result < 0)
		err(1, "%s failed", request_name);
	return result;
}

static uint64_t get_guest_address(const char *symbol)
{
	return CODE_ADDRESS + (uintptr_t)symbol - (uintptr_t)guest_start;
}

static void set_entry(char *memory, uint64_t table_address, unsigned int index, uint64_t entry)
{
	memcpy(memory + table_address + index * sizeof(entry), &entry, sizeof(entry));
}

/*
 * The alias range has one L1 table and one frame, so its TLB misses cause no cache misses.
 * The upper half is empty, so both of EPTI's views map the same pages.
 */
static void build_page_tables(char *memory)
{
	set_entry(memory, FIRST_PML4_ADDRESS, 0, L3_ADDRESS | PTE_USER);
	set_entry(memory, SECOND_PML4_ADDRESS, 0, L3_ADDRESS | PTE_USER);
	set_entry(memory, L3_ADDRESS, 0, L2_ADDRESS | PTE_USER);
	set_entry(memory, L2_ADDRESS, 0, CODE_L1_ADDRESS | PTE_USER);
	set_entry(memory, CODE_L1_ADDRESS, CODE_ADDRESS / PAGE_SIZE, CODE_ADDRESS | PTE_KERNEL);
	set_entry(memory, CODE_L1_ADDRESS, USER_CODE_ADDRESS / PAGE_SIZE, CODE_ADDRESS | PTE_USER);

	for (unsigned int index = 0; index < ALIAS_PAGE_COUNT / TABLE_ENTRY_COUNT; index++)
		set_entry(memory, L2_ADDRESS, ALIAS_ADDRESS / HUGE_PAGE_SIZE + index,
			  ALIAS_L1_ADDRESS | PTE_KERNEL);
	for (unsigned int index = 0; index < TABLE_ENTRY_COUNT; index++)
		set_entry(memory, ALIAS_L1_ADDRESS, index, ZERO_PAGE_ADDRESS | PTE_KERNEL);
}

static void add_memory(int vm_fd)
{
	char *memory = aligned_alloc(HUGE_PAGE_SIZE, MEMORY_SIZE);
	struct kvm_userspace_memory_region region = {
		.memory_size = MEMORY_SIZE,
		.userspace_addr = (uintptr_t)memory,
	};

	if (!memory)
		err(1, "cannot allocate %llu bytes of guest memory", MEMORY_SIZE);

	/* QEMU gives the same advice, and also continues without huge pages. */
	madvise(memory, MEMORY_SIZE, MADV_HUGEPAGE);
	memset(memory + FIRST_PML4_ADDRESS, 0, ZERO_PAGE_ADDRESS + PAGE_SIZE - FIRST_PML4_ADDRESS);
	memcpy(memory + CODE_ADDRESS, guest_start, PAGE_SIZE);
	build_page_tables(memory);
	call_ioctl(vm_fd, KVM_SET_USER_MEMORY_REGION, &region);
}

static void set_cpuid(int kvm_fd, int vcpu_fd)
{
	struct kvm_cpuid2 *cpuid =
		calloc(1, sizeof(*cpuid) + MAX_CPUID_ENTRIES * sizeof(*cpuid->entries));

	if (!cpuid)
		err(1, "cannot allocate %d CPUID entries", MAX_CPUID_ENTRIES);
	cpuid->nent = MAX_CPUID_ENTRIES;
	call_ioctl(kvm_fd, KVM_GET_SUPPORTED_CPUID, cpuid);
	call_ioctl(vcpu_fd, KVM_SET_CPUID2, cpuid);
	free(cpuid);
}

static void enter_long_mode(int vcpu_fd)
{
	struct kvm_segment segment = { .limit = UINT32_MAX, .present = 1, .s = 1, .g = 1 };
	struct kvm_sregs sregs;

	call_ioctl(vcpu_fd, KVM_GET_SREGS, &sregs);
	sregs.cs = segment;
	sregs.cs.selector = CODE_SELECTOR;
	sregs.cs.type = 11;
	sregs.cs.l = 1;
	sregs.ss = segment;
	sregs.ss.selector = DATA_SELECTOR;
	sregs.ss.type = 3;
	sregs.gdt.base = get_guest_address(guest_gdt);
	sregs.gdt.limit = get_guest_address(guest_gdt_end) - sregs.gdt.base - 1;
	sregs.idt.limit = 0;
	sregs.cr0 = X86_CR0_PE | X86_CR0_ET | X86_CR0_NE | X86_CR0_WP | X86_CR0_PG;
	sregs.cr3 = FIRST_PML4_ADDRESS;
	sregs.cr4 = X86_CR4_PAE | X86_CR4_PCIDE;
	sregs.efer = GUEST_EFER;
	call_ioctl(vcpu_fd, KVM_SET_SREGS, &sregs);
}

static void set_msr(int vcpu_fd, uint32_t index, uint64_t value)
{
	union {
		struct kvm_msrs msrs;
		char storage[sizeof(struct kvm_msrs) + sizeof(struct kvm_msr_entry)];
	} request = { .msrs.nmsrs = 1 };

	request.msrs.entries[0] = (struct kvm_msr_entry){ .index = index, .data = value };
	if (call_ioctl(vcpu_fd, KVM_SET_MSRS, &request) != 1)
		errx(1, "KVM refused a write to MSR %#x", index);
}

struct vm create_vm(int kvm_fd, enum kvm_epti_policy policy)
{
	struct kvm_epti_config config = {
		.flags = KVM_EPTI_CONFIG_MDS,
		.policy = policy,
		.mds = KVM_EPTI_MDS_OFF,
	};
	int vm_fd = call_ioctl(kvm_fd, KVM_CREATE_VM, 0);
	struct vm vm;

	if (call_ioctl(kvm_fd, KVM_CHECK_EXTENSION, KVM_CAP_EPTI))
		call_ioctl(vm_fd, KVM_SET_EPTI_CONFIG, &config);
	add_memory(vm_fd);
	call_ioctl(vm_fd, KVM_CREATE_IRQCHIP, 0);

	vm.vcpu_fd = call_ioctl(vm_fd, KVM_CREATE_VCPU, 0);
	vm.run = mmap(NULL, sizeof(*vm.run), PROT_READ, MAP_SHARED, vm.vcpu_fd, 0);
	if (vm.run == MAP_FAILED)
		err(1, "cannot map the vCPU's kvm_run");

	set_cpuid(kvm_fd, vm.vcpu_fd);
	enter_long_mode(vm.vcpu_fd);
	set_msr(vm.vcpu_fd, MSR_STAR, (uint64_t)CODE_SELECTOR << 32);
	/* EPTI activates the views for an entry point in the upper half. It is never called. */
	set_msr(vm.vcpu_fd, MSR_LSTAR, policy == KVM_EPTI_POLICY_FORCE ?
		UPPER_HALF_ADDRESS : get_guest_address(syscall_entry));
	return vm;
}

int get_tsc_khz(const struct vm *vm)
{
	return call_ioctl(vm->vcpu_fd, KVM_GET_TSC_KHZ, 0);
}

uint64_t run_loop(const struct vm *vm, const struct loop *loop)
{
	struct kvm_regs regs = {
		.rip = get_guest_address(time_loop),
		.rflags = X86_EFLAGS_FIXED,
		/* SYSRET loads RFLAGS from R11. */
		.r11 = X86_EFLAGS_FIXED,
		.r8 = get_guest_address(loop->code),
		.r9 = loop->iteration_count,
		.rsi = loop->operands[0],
		.rdi = loop->operands[1],
	};

	call_ioctl(vm->vcpu_fd, KVM_SET_REGS, &regs);
	while (ioctl(vm->vcpu_fd, KVM_RUN, 0) < 0) {
		if (errno != EINTR)
			err(1, "KVM_RUN failed in the loop '%s'", loop->name);
	}
	call_ioctl(vm->vcpu_fd, KVM_GET_REGS, &regs);
	if (vm->run->exit_reason != KVM_EXIT_IO)
		errx(1, "the loop '%s' ended with KVM exit reason %u at RIP %#llx, expected I/O",
		     loop->name, vm->run->exit_reason, regs.rip);
	return regs.r15;
}
