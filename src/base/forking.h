/* Keeps the library's sockets out of forked children. A child that held one would keep its port
 * busy, and hide its parent's death from the peers. The list is the process's, as the descriptors
 * are. Any thread may call. */
#ifndef PSLITE_BASE_FORKING_H
#define PSLITE_BASE_FORKING_H

#include <sys/socket.h>

/* As socket() and accept4(), with close-on-exec. The socket is closed with close(). */
int forking_socket(int family, int type);
int forking_accept(int listener, struct sockaddr *address, socklen_t *size, int flags);

/* For a descriptor that another library has opened. Unless it is a socket, call forking_forget
 * before it is closed. */
void forking_note(int descriptor);
void forking_forget(int descriptor);

/* For another library's number for one of our sockets, which that library may have closed already.
 */
void forking_note_copy(int number, int socket);

#endif
