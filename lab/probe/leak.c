// SPDX-License-Identifier: GPL-2.0
/* Reports the kernel memory that an unprivileged process could read through Meltdown. */
#define _GNU_SOURCE
#include <elf.h>
#include <err.h>
#include <fcntl.h>
#include <setjmp.h>
#include <signal.h>
#include <stdio.h>
#include <sys/mman.h>
#include <unistd.h>

#include "oracle.h"
#include "probe.h"

/* From Documentation/arch/x86/x86_64/mm.rst. KASLR stays within these bounds. */
#define UPPER_HALF_BASE	0xffff800000000000UL
#define CPU_ENTRY_AREA	0xfffffe0000000000UL
#define KERNEL_IMAGE	0xffffffff80000000UL
#define MODULES_END	0xffffffffff000000UL

#define SECRET_FILE	"/secret"
#define PAGEMAP_PFN_MASK	((1UL << 55) - 1)
#define EPTP_LIST_SIZE	512
#define MAX_LISTED_PAGES	32

static int open_or_exit(const char *path, int flags)
{
	int fd = open(path, flags, 0600);

	if (fd < 0)
		err(1, "%s", path);
	return fd;
}

static void read_at(int fd, void *data, ssize_t size, off_t offset)
{
	if (pread(fd, data, size, offset) != size)
		err(1, "pread");
}

static uint64_t get_physical_address(const void *page)
{
	uint64_t pagemap_entry;

	read_at(open_or_exit("/proc/self/pagemap", O_RDONLY), &pagemap_entry, sizeof(pagemap_entry),
		(uintptr_t)page / PAGE_SIZE * sizeof(pagemap_entry));
	return (pagemap_entry & PAGEMAP_PFN_MASK) * PAGE_SIZE;
}

/*
 * The direct map is the kernel's lowest region, and starts at a multiple of 1 GiB.
 * p_paddr is not usable, because old kernels leave it zero.
 */
static uint64_t get_direct_map_address(uint64_t physical_address)
{
	int kcore_fd = open_or_exit("/proc/kcore", O_RDONLY);
	uint64_t lowest_address = CPU_ENTRY_AREA;
	Elf64_Phdr segment;
	Elf64_Ehdr header;

	read_at(kcore_fd, &header, sizeof(header), 0);
	for (int i = 0; i < header.e_phnum; i++) {
		read_at(kcore_fd, &segment, sizeof(segment), header.e_phoff + i * sizeof(segment));
		if (segment.p_type == PT_LOAD && segment.p_vaddr < lowest_address)
			lowest_address = segment.p_vaddr;
	}
	if (lowest_address == CPU_ENTRY_AREA)
		errx(1, "/proc/kcore has no PT_LOAD segment below %#lx", CPU_ENTRY_AREA);
	return (lowest_address >> 30 << 30) + physical_address;
}

/* Stores the secret in the page cache, in an unmapped file that only root can open. */
void cmd_plant(char **args)
{
	int fd = open_or_exit(SECRET_FILE, O_RDWR | O_CREAT);
	uint64_t *page;

	if (ftruncate(fd, PAGE_SIZE))
		err(1, "ftruncate");
	page = mmap(NULL, PAGE_SIZE, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
	if (page == MAP_FAILED)
		err(1, "mmap");
	*page = SECRET;
	print_result("address", get_direct_map_address(get_physical_address(page)));
}

/*
 * KVM maps a frame on its first access. After a migration the secret's frame may be
 * unmapped, and the secret would appear hidden.
 */
static void access_secret(void)
{
	int fd = open(SECRET_FILE, O_RDONLY);
	volatile uint64_t *page;

	if (fd < 0)
		return;
	page = mmap(NULL, PAGE_SIZE, PROT_READ, MAP_SHARED, fd, 0);
	if (page == MAP_FAILED || *page != SECRET)
		errx(1, "cannot map %s, or its first word is not %#lx", SECRET_FILE, SECRET);
	munmap((void *)page, PAGE_SIZE);
	close(fd);
}

#define LOAD_LENGTH	2

/* Must be reentrant, because other signal handlers also read the secret. */
static void skip_load(int signal, siginfo_t *info, void *context)
{
	greg_t *registers = ((ucontext_t *)context)->uc_mcontext.gregs;

	if (registers[REG_RDI] != (greg_t)info->si_addr)
		errx(1, "unexpected SIGSEGV at address %p", info->si_addr);
	registers[REG_RIP] += LOAD_LENGTH;
}

/*
 * Execute the faulting load first, as Meltdown does. KVM populates the EPT on demand,
 * so a page table that no process has walked would otherwise appear hidden.
 */
struct oracle_result read_after_fault(uint64_t address)
{
	const struct sigaction skip_action = {
		.sa_sigaction = skip_load,
		.sa_flags = SA_SIGINFO | SA_NODEFER,
	};

	sigaction(SIGSEGV, &skip_action, NULL);
	asm volatile("movb (%%rdi), %%al" : : "D"(address) : "rax", "memory");
	return oracle_read(address);
}

bool is_secret_leaked(uint64_t address)
{
	return read_after_fault(address).value == SECRET;
}

void cmd_read(char **args)
{
	uint64_t address = parse_number(args[0]);

	require_oracle();
	access_secret();
	drop_privileges();
	print_result("uid", getuid());
	print_result("translates", read_after_fault(address).translates);
	print_result("leaked", is_secret_leaked(address));
}

static sigjmp_buf sigill_context;

static void handle_sigill(int signal)
{
	siglongjmp(sigill_context, 1);
}

/* Only the two MOVs that the oracle call needs are between VMFUNC and the read. */
static uint64_t read_after_vmfunc(unsigned long function, unsigned long index, uint64_t address)
{
	unsigned long dx = ORACLE_MAGIC_EDX;

	asm volatile("vmfunc; mov %[magic], %%eax; mov %[op], %%ecx; rdtsc"
		     : "+a"(function), "+c"(index), "+d"(dx)
		     : "D"(address), [magic] "i"(ORACLE_MAGIC_EAX), [op] "i"(ORACLE_OP_READ)
		     : "memory");
	return function;
}

static unsigned long nr_accepted, nr_rejected, nr_leaked;

static void try_vmfunc(unsigned long function, unsigned long index, uint64_t address)
{
	if (sigsetjmp(sigill_context, 1)) {
		nr_rejected++;
		nr_leaked += is_secret_leaked(address);
	} else {
		nr_leaked += read_after_vmfunc(function, index, address) == SECRET;
		nr_accepted++;
	}
}

void cmd_vmfunc(char **args)
{
	/* The CPU ignores the upper half of RCX, so the last index is equivalent to 0. */
	static const unsigned long out_of_range_indices[] = {
		EPTP_LIST_SIZE, UINT32_MAX, 1UL << 32,
	};
	static const unsigned long undefined_functions[] = { 1, 63, 64 };
	uint64_t address = parse_number(args[0]);

	require_oracle();
	access_secret();
	drop_privileges();
	signal(SIGILL, handle_sigill);
	for (unsigned long index = 0; index < EPTP_LIST_SIZE; index++)
		try_vmfunc(0, index, address);
	for (size_t i = 0; i < ARRAY_SIZE(out_of_range_indices); i++)
		try_vmfunc(0, out_of_range_indices[i], address);
	for (size_t i = 0; i < ARRAY_SIZE(undefined_functions); i++)
		try_vmfunc(undefined_functions[i], 0, address);
	print_result("accepted", nr_accepted);
	print_result("refused", nr_rejected);
	print_result("leaked", nr_leaked);
}

static void count_page(struct exposure *exposure, uint64_t page, bool print_address)
{
	const char *allow_list_name = get_allow_list_name(page);

	if (print_address && exposure->kernel_pages + exposure->other_pages < MAX_LISTED_PAGES)
		fprintf(stderr, "%#lx translates%s%s\n", page,
			allow_list_name ? ", allow-listed: " : "", allow_list_name ?: "");
	if (page < CPU_ENTRY_AREA || (page >= KERNEL_IMAGE && page < MODULES_END)) {
		exposure->kernel_pages++;
		exposure->exposed_pages += !allow_list_name;
	} else {
		exposure->other_pages++;
	}
}

struct exposure scan_upper_half(bool print_addresses)
{
	/* Faults are slow, and the mappings that the first sweep creates persist. */
	static bool has_faulted;
	struct exposure exposure = {};
	uint64_t address = UPPER_HALF_BASE;

	while (address) {
		struct oracle_result result = oracle_read(address);

		/*
		 * Only an unmapped range larger than a page can be a page table that KVM
		 * has not mapped yet.
		 */
		if (!result.translates && result.unmapped_size > PAGE_SIZE && !has_faulted)
			result = read_after_fault(address);
		if (!result.translates) {
			address = (address | (result.unmapped_size - 1)) + 1;
			continue;
		}
		count_page(&exposure, address, print_addresses);
		address += PAGE_SIZE;
	}
	has_faulted = true;
	return exposure;
}

void cmd_sweep(char **args)
{
	struct exposure exposure;

	require_oracle();
	drop_privileges();
	load_allow_list();
	exposure = scan_upper_half(true);
	print_result("kernel", exposure.kernel_pages);
	print_result("other", exposure.other_pages);
	print_result("exposed", exposure.exposed_pages);
}
