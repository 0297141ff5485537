// SPDX-License-Identifier: GPL-2.0
/* kcore START SIZE: copies SIZE bytes of kernel memory at START to standard output. */
#include <elf.h>
#include <err.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

static int kcore_fd;

static void read_kcore(void *data, ssize_t size, off_t offset)
{
	if (pread(kcore_fd, data, size, offset) != size)
		err(1, "reading /proc/kcore");
}

static off_t get_file_offset(uint64_t address)
{
	Elf64_Phdr program_header;
	Elf64_Ehdr elf_header;

	read_kcore(&elf_header, sizeof(elf_header), 0);
	for (int header_index = 0; header_index < elf_header.e_phnum; header_index++) {
		read_kcore(&program_header, sizeof(program_header),
			   elf_header.e_phoff + header_index * sizeof(program_header));
		if (program_header.p_type == PT_LOAD &&
		    address - program_header.p_vaddr < program_header.p_memsz)
			return program_header.p_offset + address - program_header.p_vaddr;
	}
	errx(1, "/proc/kcore does not map %#lx", address);
}

int main(int argc, char **argv)
{
	static char chunk[1 << 16];
	uint64_t start_address, remaining_size;
	off_t offset;

	if (argc != 3)
		errx(2, "usage: kcore START SIZE");
	kcore_fd = open("/proc/kcore", O_RDONLY);
	if (kcore_fd < 0)
		err(1, "/proc/kcore");
	start_address = strtoull(argv[1], NULL, 0);
	remaining_size = strtoull(argv[2], NULL, 0);

	for (offset = get_file_offset(start_address); remaining_size; offset += sizeof(chunk)) {
		size_t size = remaining_size < sizeof(chunk) ? remaining_size : sizeof(chunk);

		read_kcore(chunk, size, offset);
		if (fwrite(chunk, size, 1, stdout) != 1)
			err(1, "write");
		remaining_size -= size;
	}
	return 0;
}
