// SPDX-License-Identifier: GPL-2.0
/* Drivers for the QEMU devices that tests use to cause interrupts, DMA and memslot changes. */
#include "kernel.h"

#define PIT_COMMAND	0x43
#define PIT_COUNTER	0x40
#define PIT_ONE_SHOT	0x30
#define PIT_5_MS	5966

#define PCI_ADDRESS	0xcf8
#define PCI_DATA	0xcfc
#define PCI_ENABLE	BIT(31)
/* The i440FX register that makes the BIOS's 64 KiB read-only or writable */
#define PAM		0x59
#define PAM_READABLE	0x10
#define PAM_WRITABLE	0x20

#define PCI_COMMAND		0x04
#define PCI_COMMAND_MEMORY	2
#define PCI_BAR2		0x18
#define SHARED_MEMORY_DEVICE	4

#define FW_CFG_DMA_PORT		0x518
#define FW_CFG_KERNEL_DATA	0x11
#define FW_CFG_READ		2
#define FW_CFG_SKIP		4
#define FW_CFG_SELECT		8

static bool nmi_received, timer_expired;

static void record_nmi(struct frame *frame)
{
	WRITE_ONCE(nmi_received, true);
}

void schedule_nmi(void)
{
	write_port(PIT_COMMAND, PIT_ONE_SHOT);
	write_port(PIT_COUNTER, PIT_5_MS & 0xff);
	write_port(PIT_COUNTER, PIT_5_MS >> 8);
}

/* The firmware leaves the PIT running. */
void route_pit_to_nmi(void (*handler)(struct frame *frame))
{
	handlers[NMI_VECTOR] = record_nmi;
	schedule_nmi();
	wrmsr(MSR_APIC_LVT0, APIC_NMI);
	while (!READ_ONCE(nmi_received))
		;
	handlers[NMI_VECTOR] = handler;
}

static void handle_timer_interrupt(struct frame *frame)
{
	wrmsr(MSR_APIC_EOI, 0);
	WRITE_ONCE(timer_expired, true);
}

void sleep_ms(u64 milliseconds)
{
	handlers[TIMER_VECTOR] = handle_timer_interrupt;
	WRITE_ONCE(timer_expired, false);
	start_timer(milliseconds);
	while (!READ_ONCE(timer_expired))
		asm volatile("sti; hlt; cli");
}

void write_pci_config(int device, int offset, uint32_t value)
{
	write_port32(PCI_ADDRESS, PCI_ENABLE | device << 11 | offset);
	write_port32(PCI_DATA, value);
}

/*
 * Toggles the write permission of the BIOS area, which QEMU merges with adjacent RAM
 * if writable.
 */
void recreate_memslot(void)
{
	const uint16_t port = PCI_DATA + PAM % 4;

	write_port32(PCI_ADDRESS, PCI_ENABLE | (PAM & ~3));
	write_port(port, (read_port(port) ^ PAM_WRITABLE) | PAM_READABLE);
}

void move_shared_memory(u64 address)
{
	write_pci_config(SHARED_MEMORY_DEVICE, PCI_COMMAND, 0);
	write_pci_config(SHARED_MEMORY_DEVICE, PCI_BAR2, address);
	write_pci_config(SHARED_MEMORY_DEVICE, PCI_BAR2 + 4, address >> 32);
	write_pci_config(SHARED_MEMORY_DEVICE, PCI_COMMAND, PCI_COMMAND_MEMORY);
}

static void run_fw_cfg_dma(uint32_t command, uint32_t length, u64 address)
{
	static struct { uint32_t command, length; u64 address; } transfer;

	transfer.command = __builtin_bswap32(command);
	transfer.length = __builtin_bswap32(length);
	transfer.address = __builtin_bswap64(address);
	asm volatile("outl %0, %w1"
		     : : "a"(__builtin_bswap32(virt_to_phys(&transfer))), "d"(FW_CFG_DMA_PORT)
		     : "memory");
}

void copy_by_dma(void *destination, const void *source, u64 size)
{
	run_fw_cfg_dma(FW_CFG_KERNEL_DATA << 16 | FW_CFG_SELECT | FW_CFG_SKIP,
		       virt_to_phys(source) - LOAD_ADDRESS, 0);
	run_fw_cfg_dma(FW_CFG_READ, size, virt_to_phys(destination));
}
