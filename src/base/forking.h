/* Closes the library's descriptors in forked children. A child that kept a socket would keep its
 * port busy, and would hide its parent's death from the peers. The whole process has one list of
 * these descriptors. Any thread may call. */
#ifndef PSLITE_BASE_FORKING_H
#define PSLITE_BASE_FORKING_H

#include <stdbool.h>
#include <sys/socket.h>

/* These work as socket() and accept4() do, but the new socket is closed on exec and in forked
 * children. Close it with close(). */
int forking_socket(int family, int type);
int forking_accept(int listener, struct sockaddr *address, socklen_t *size, int flags);

/* Has forked children close a descriptor that another library has opened. Unless the descriptor is
 * a socket, call forking_forget before it is closed. */
void forking_note(int descriptor);
void forking_forget(int descriptor);

/* Has forked children close `number`, which is another library's duplicate of `socket`. Does
 * nothing if that library has closed its duplicate already. */
void forking_note_copy(int number, int socket);

/* Whether a child gets its own copy of each pinned page. Before Linux 5.12 it does not, and a fork
 * could leave a device with the child's copy. */
bool forking_copies_pinned_pages(void);

#endif
