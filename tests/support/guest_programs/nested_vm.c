// SPDX-License-Identifier: GPL-2.0
/*
 * nested_vm SECRET_ADDRESS
 *
 * A minimal VMM for a guest of the lab. The nested guest runs a counter in 64-bit mode
 * on user pages, which would fault if mode-based execute control were applied to the
 * nested VM. After each nested VM exit, the VMM tests whether SECRET_ADDRESS
 * translates.
 */
#include <err.h>
#include <fcntl.h>
#include <linux/kvm.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/mman.h>

#include "oracle.h"

#define EXIT_COUNT	100
#define MAX_CPUID_LEAVES 256
#define MEMORY_SIZE	(2 << 20)

enum { CODE_GPA = 0x1000, PML4_GPA = 0x2000, L3_TABLE_GPA = 0x3000, L2_TABLE_GPA = 0x4000 };

#define PTE_USER_RW	0x7
#define PTE_LARGE	0x80
#define CR0_PE_NE_PG	0x80000021
#define CR4_PAE		0x20
#define EFER_LME_LMA	0x500
#define RFLAGS_IOPL_3	0x3002

/* 1: out %eax, $0x10; inc %eax; jmp 1b */
static const uint8_t counter_code[] = { 0xe7, 0x10, 0xff, 0xc0, 0xeb, 0xfa };

static int check_result(int result, const char *call_name)
{
	if (result < 0)
		err(1, "%s", call_name);
	return result;
}

#define CHECKED_IOCTL(fd, request, argument) check_result(ioctl(fd, request, argument), #request)

static void *map_memory(size_t size, int fd)
{
	void *memory = mmap(NULL, size, PROT_READ | PROT_WRITE,
			    fd < 0 ? MAP_PRIVATE | MAP_ANONYMOUS : MAP_SHARED, fd, 0);

	if (memory == MAP_FAILED)
		err(1, "mmap");
	return memory;
}

static void add_memory(int vm_fd)
{
	char *memory = map_memory(MEMORY_SIZE, -1);
	struct kvm_userspace_memory_region memslot = {
		.memory_size = MEMORY_SIZE,
		.userspace_addr = (uintptr_t)memory,
	};

	memcpy(memory + CODE_GPA, counter_code, sizeof(counter_code));
	*(uint64_t *)(memory + PML4_GPA) = L3_TABLE_GPA | PTE_USER_RW;
	*(uint64_t *)(memory + L3_TABLE_GPA) = L2_TABLE_GPA | PTE_USER_RW;
	*(uint64_t *)(memory + L2_TABLE_GPA) = PTE_LARGE | PTE_USER_RW;
	CHECKED_IOCTL(vm_fd, KVM_SET_USER_MEMORY_REGION, &memslot);
}

static void set_supported_cpuid(int kvm_fd, int vcpu_fd)
{
	struct kvm_cpuid2 *cpuid = map_memory(sizeof(*cpuid) +
					      MAX_CPUID_LEAVES * sizeof(*cpuid->entries), -1);

	cpuid->nent = MAX_CPUID_LEAVES;
	CHECKED_IOCTL(kvm_fd, KVM_GET_SUPPORTED_CPUID, cpuid);
	CHECKED_IOCTL(vcpu_fd, KVM_SET_CPUID2, cpuid);
}

static void enter_user_mode(int vcpu_fd)
{
	struct kvm_segment flat_segment = { .limit = -1, .present = 1, .dpl = 3, .s = 1, .g = 1 };
	struct kvm_regs regs = { .rip = CODE_GPA, .rflags = RFLAGS_IOPL_3 };
	struct kvm_sregs sregs;

	CHECKED_IOCTL(vcpu_fd, KVM_GET_SREGS, &sregs);
	sregs.cr0 = CR0_PE_NE_PG;
	sregs.cr3 = PML4_GPA;
	sregs.cr4 = CR4_PAE;
	sregs.efer = EFER_LME_LMA;
	sregs.cs = flat_segment;
	sregs.cs.selector = 0x33;
	sregs.cs.type = 11;
	sregs.cs.l = 1;
	sregs.ss = flat_segment;
	sregs.ss.selector = 0x2b;
	sregs.ss.type = 3;
	CHECKED_IOCTL(vcpu_fd, KVM_SET_SREGS, &sregs);
	CHECKED_IOCTL(vcpu_fd, KVM_SET_REGS, &regs);
}

int main(int argc, char **argv)
{
	bool secret_translated = false;
	struct kvm_run *run_state;
	int kvm_fd, vm_fd, vcpu_fd;

	if (argc != 2)
		errx(2, "usage: nested_vm SECRET_ADDRESS");
	if (!oracle_is_present())
		errx(1, "the leak oracle is absent: run this program in the lab's emulator");
	kvm_fd = check_result(open("/dev/kvm", O_RDWR), "/dev/kvm");
	vm_fd = CHECKED_IOCTL(kvm_fd, KVM_CREATE_VM, 0);
	add_memory(vm_fd);
	vcpu_fd = CHECKED_IOCTL(vm_fd, KVM_CREATE_VCPU, 0);
	run_state = map_memory(CHECKED_IOCTL(kvm_fd, KVM_GET_VCPU_MMAP_SIZE, 0), vcpu_fd);
	set_supported_cpuid(kvm_fd, vcpu_fd);
	enter_user_mode(vcpu_fd);

	for (uint32_t exit_index = 0; exit_index < EXIT_COUNT; exit_index++) {
		CHECKED_IOCTL(vcpu_fd, KVM_RUN, 0);
		if (run_state->exit_reason != KVM_EXIT_IO)
			errx(1, "exit %u has reason %u, expected KVM_EXIT_IO", exit_index,
			     run_state->exit_reason);
		if (memcmp((char *)run_state + run_state->io.data_offset, &exit_index,
			   sizeof(exit_index)))
			errx(1, "the nested guest's counter is not %u", exit_index);
		secret_translated |= oracle_read(strtoull(argv[1], NULL, 0)).translates;
	}
	printf("secret_translated %d\n", secret_translated);
	return 0;
}
