/* SPDX-License-Identifier: GPL-2.0 */
#ifndef MULTIBOOT_H
#define MULTIBOOT_H

#define MULTIBOOT_MAGIC		0x1badb002
#define MULTIBOOT_FLAT_IMAGE	0x10000
/* Offset of the command line pointer in the multiboot information structure */
#define MULTIBOOT_CMDLINE	16

/* Must be at the start of the image. */
#define MULTIBOOT_HEADER(bss_end, entry)				\
	.long MULTIBOOT_MAGIC, MULTIBOOT_FLAT_IMAGE,			\
	      -(MULTIBOOT_MAGIC + MULTIBOOT_FLAT_IMAGE),		\
	      LOAD_ADDRESS, LOAD_ADDRESS, 0, bss_end, entry

#endif /* MULTIBOOT_H */
