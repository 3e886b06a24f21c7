package main

import (
	"context"
	"encoding/binary"
	"fmt"
	"sync"
	"syscall"
	"unsafe"
)

const (
	sysUringSetup      = 425
	sysUringEnter      = 426
	uringEntriesOffset = 0x10000000
	uringGetEvents     = 1
	uringRead          = 22
	uringSize          = 64
)

// A ring is an io_uring that takes uringSize reads in all.
type ring struct {
	sync.Mutex
	descriptor      uintptr
	tail, array     uint32
	completions     uint32
	queues, entries []byte
	submitted       uint32
	buffer          []byte
}

func newRing() *ring {
	var parameters [30]uint32
	descriptor, _, errno := syscall.Syscall(sysUringSetup, uringSize, uintptr(unsafe.Pointer(&parameters)), 0)
	if errno != 0 {
		check(errno)
	}
	mapping := func(descriptor int, offset int64, size uint32, flags int) []byte {
		return must(syscall.Mmap(descriptor, offset, int(size), syscall.PROT_READ|syscall.PROT_WRITE, flags))
	}
	r := &ring{descriptor: descriptor, tail: parameters[11], array: parameters[16], completions: parameters[25]}
	r.queues = mapping(int(descriptor), 0, r.array+4*uringSize, syscall.MAP_SHARED)
	r.entries = mapping(int(descriptor), uringEntriesOffset, 64*uringSize, syscall.MAP_SHARED)
	r.buffer = mapping(-1, 0, 4096, syscall.MAP_PRIVATE|syscall.MAP_ANON)
	return r
}

func (r *ring) read(descriptor int) {
	r.Lock()
	defer r.Unlock()
	entry, order := r.entries[64*r.submitted:], binary.LittleEndian
	entry[0] = uringRead
	order.PutUint32(entry[4:], uint32(descriptor))
	order.PutUint64(entry[16:], uint64(uintptr(unsafe.Pointer(&r.buffer[0]))))
	order.PutUint32(entry[24:], uint32(len(r.buffer)))
	order.PutUint32(r.queues[r.array+4*r.submitted:], r.submitted)
	r.submitted++
	order.PutUint32(r.queues[r.tail:], r.submitted)
	r.enter(1, 0)
}

// await returns once that many reads have succeeded.
func (r *ring) await(count int) {
	for index := range uint32(count) {
		result := r.queues[r.completions+16*index+8:]
		for binary.LittleEndian.Uint32(result) == 0 {
			r.enter(0, count)
		}
		if bytes := int32(binary.LittleEndian.Uint32(result)); bytes < 0 {
			check(syscall.Errno(-bytes))
		}
	}
}

func (r *ring) enter(submit, await int) {
	for {
		_, _, errno := syscall.Syscall6(sysUringEnter, r.descriptor, uintptr(submit), uintptr(await), uringGetEvents, 0, 0)
		if errno == 0 {
			return
		} else if errno != syscall.EINTR {
			check(errno)
		}
	}
}

// Linux 6.1 would read a pipe on a worker thread, and cancel the read if signals keep that from starting.
func socketPair() (reader, writer int) {
	ends := must(syscall.Socketpair(syscall.AF_UNIX, syscall.SOCK_STREAM, 0))
	return ends[0], ends[1]
}

// uring COUNT: that many requests wait on one ring at once; request n reads n + 1 bytes. Then the
// span "hasty" ends before its read does.
func uring(args arguments) {
	r, count := newRing(), args.number(0)
	var submitted, ended sync.WaitGroup
	completed := make(chan struct{})
	var writers []int
	for number := range count {
		reader, writer := socketPair()
		writers = append(writers, writer)
		submitted.Add(1)
		ended.Go(func() {
			inSpan(noSpan, fmt.Sprint(rootName(number), " ", number), func(context.Context) {
				r.read(reader)
				submitted.Done()
				<-completed
			})
		})
	}
	submitted.Wait()
	for number, writer := range writers {
		must(syscall.Write(writer, make([]byte, number+1)))
	}
	r.await(count)
	close(completed)
	ended.Wait()

	reader, writer := socketPair()
	inSpan(noSpan, "hasty", func(context.Context) { r.read(reader) })
	must(syscall.Write(writer, []byte{1}))
	r.await(count + 1)
}
