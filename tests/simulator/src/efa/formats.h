/* The entries of EFA's queues, as libefa writes and reads them. No header that is installed has them. */
#ifndef EFA_FORMATS_H
#define EFA_FORMATS_H

#include <stdint.h>

enum { SEND_BUFFERS = 2, INLINE_BYTES = 32, WIDE_INLINE_BYTES = 80, LKEY_MASK = 0xffffff, UNKNOWN_AH = 0xffff };

enum operation { OP_SEND, OP_READ, OP_WRITE };

enum status {
	STATUS_OK = 0,
	STATUS_FLUSHED = 1,
	STATUS_UNSUPPORTED_OP = 3,
	STATUS_INVALID_AH = 4,
	STATUS_INVALID_LKEY = 5,
	STATUS_BAD_LENGTH = 6,
	STATUS_REMOTE_BAD_ADDRESS = 7,
	STATUS_REMOTE_ABORT = 8,
	STATUS_REMOTE_BAD_QP = 9,
	STATUS_REMOTE_RNR = 10,
	STATUS_REMOTE_BAD_LENGTH = 11,
	STATUS_UNRESPONSIVE = 13,
	STATUS_REMOTE_UNKNOWN_PEER = 14,
	STATUS_UNREACHABLE = 15,
	STATUS_REMOTE_FEATURE_MISMATCH = 18,
};

struct send_buffer {
	uint32_t length, key;
	uint64_t address;
};

/* A queue may have narrow entries, which are the first half of this. */
struct send_entry {
	uint16_t request_id;
	uint8_t operation : 4, has_immediate : 1, is_inline : 1;
	uint8_t ring_flags;
	uint16_t remote_qp;
	uint16_t count; /* of buffers, or of inline bytes */
	uint32_t immediate;
	uint16_t ah;
	uint32_t qkey;
	uint8_t reserved[12];
	union {
		struct send_buffer buffers[SEND_BUFFERS];
		uint8_t bytes[WIDE_INLINE_BYTES];
		struct {
			struct send_buffer remote;
			union {
				struct send_buffer local;
				uint8_t written_bytes[WIDE_INLINE_BYTES];
			};
		};
	};
};
enum { NARROW_ENTRY = 64 };

/* A receive is one or more of these. */
struct receive_buffer {
	uint64_t address;
	uint16_t request_id, length;
	uint32_t key : 24, : 6, first : 1, last : 1;
};

enum queue { QUEUE_SEND = 1, QUEUE_RECEIVE };

/* A CQ may have short entries, which lack the union. */
struct completion {
	uint16_t request_id;
	uint8_t status;
	uint8_t phase : 1, queue : 2, has_immediate : 1, operation : 3, unsolicited : 1;
	uint16_t qp;
	uint16_t length, ah, source_qp;
	uint32_t immediate;
	union {
		uint16_t length_high; /* of a write */
		uint8_t source_gid[16]; /* of a send from an unknown AH */
	};
};
enum { SHORT_COMPLETION = 16, COMPLETION_PHASE_BYTE = 3 };

struct cq_doorbell {
	uint32_t consumed : 16, : 13, sequence : 2, arm : 1;
};

_Static_assert(sizeof(struct send_entry) == 128 && sizeof(struct receive_buffer) == 16 &&
	       sizeof(struct completion) == 32, "the sizes are libefa's");

#endif
