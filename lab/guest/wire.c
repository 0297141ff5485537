// SPDX-License-Identifier: GPL-2.0
/*
 * wire OFFSET: tunnel the packets of the TUN device "wire" through two mailboxes at
 * OFFSET of the transfer disk. lab/eptilab/network.py copies each host's outbox to the
 * other's inbox. A batch stays in the outbox until it is acknowledged.
 */
#define _GNU_SOURCE
#include <err.h>
#include <fcntl.h>
#include <linux/if.h>
#include <linux/if_tun.h>
#include <poll.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <unistd.h>

#define SECTOR_SIZE	512
#define MAILBOX_SIZE	(1 << 20)
#define MAX_PACKET_SIZE	0xffff
#define POLL_INTERVAL_MS 4

/* A mailbox's first sector. The batch follows: packets, each prefixed by its 16-bit length. */
struct mailbox_header {
	uint16_t sent_sequence;
	uint16_t acknowledged_sequence;
	uint32_t length;
};

static uint8_t buffer[MAILBOX_SIZE - SECTOR_SIZE] __attribute__((aligned(4096)));
static int disk_fd, tun_fd;

static void transfer_sectors(bool is_write, size_t length, off_t offset)
{
	ssize_t aligned_size = (length + SECTOR_SIZE - 1) / SECTOR_SIZE * SECTOR_SIZE;

	if ((is_write ? pwrite(disk_fd, buffer, aligned_size, offset) :
			pread(disk_fd, buffer, aligned_size, offset)) != aligned_size)
		err(1, "cannot %s %zd bytes at offset %lld of /dev/transfer",
		    is_write ? "write" : "read", aligned_size, (long long)offset);
}

static void deliver_packets(size_t batch_length)
{
	uint16_t packet_size;

	for (size_t offset = 0; offset < batch_length;
	     offset += sizeof(packet_size) + packet_size) {
		memcpy(&packet_size, buffer + offset, sizeof(packet_size));
		if (write(tun_fd, buffer + offset + sizeof(packet_size), packet_size) < 0)
			warn("cannot write a packet of %d bytes to the TUN device", packet_size);
	}
}

static size_t collect_packets(void)
{
	size_t offset = 0;
	uint16_t packet_size;

	while (offset + sizeof(packet_size) + MAX_PACKET_SIZE <= sizeof(buffer)) {
		ssize_t read_size = read(tun_fd, buffer + offset + sizeof(packet_size),
					 MAX_PACKET_SIZE);

		if (read_size <= 0)
			break;
		packet_size = read_size;
		memcpy(buffer + offset, &packet_size, sizeof(packet_size));
		offset += sizeof(packet_size) + packet_size;
	}
	return offset;
}

int main(int argc, char **argv)
{
	struct ifreq tun_request = { .ifr_name = "wire", .ifr_flags = IFF_TUN | IFF_NO_PI };
	struct mailbox_header local_header = {}, remote_header;
	off_t outbox_offset, inbox_offset;

	if (argc != 2)
		errx(2, "usage: wire OFFSET");
	outbox_offset = strtoul(argv[1], NULL, 0);
	inbox_offset = outbox_offset + MAILBOX_SIZE;
	disk_fd = open("/dev/transfer", O_RDWR | O_DIRECT);
	tun_fd = open("/dev/net/tun", O_RDWR | O_NONBLOCK);
	if (disk_fd < 0 || tun_fd < 0 || ioctl(tun_fd, TUNSETIFF, &tun_request) || daemon(0, 0))
		err(1, "cannot open /dev/transfer, create the TUN device, or daemonize");

	for (;;) {
		struct mailbox_header previous_header = local_header;
		struct pollfd tun_poll = { .fd = tun_fd };
		size_t batch_length;

		transfer_sectors(false, SECTOR_SIZE, inbox_offset);
		memcpy(&remote_header, buffer, sizeof(remote_header));
		if (remote_header.sent_sequence != local_header.acknowledged_sequence) {
			transfer_sectors(false, remote_header.length, inbox_offset + SECTOR_SIZE);
			deliver_packets(remote_header.length);
			local_header.acknowledged_sequence = remote_header.sent_sequence;
		}

		tun_poll.events = remote_header.acknowledged_sequence ==
				  local_header.sent_sequence ? POLLIN : 0;
		batch_length = tun_poll.events ? collect_packets() : 0;
		if (batch_length) {
			transfer_sectors(true, batch_length, outbox_offset + SECTOR_SIZE);
			local_header.length = batch_length;
			local_header.sent_sequence++;
		}

		if (memcmp(&local_header, &previous_header, sizeof(local_header))) {
			memcpy(buffer, &local_header, sizeof(local_header));
			transfer_sectors(true, SECTOR_SIZE, outbox_offset);
		} else {
			poll(&tun_poll, 1, POLL_INTERVAL_MS);
		}
	}
}
