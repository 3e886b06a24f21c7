//go:build cgo_app

package main

/*
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>

// These move Go's own thread-local word away from where a pure Go binary has it.
__thread char last_path[200];
__thread long opened = 1;

static void open_in_c(char *path) {
	strncpy(last_path, path, sizeof last_path - 1);
	free(path);
	opened++;
	open(last_path, O_RDONLY);
}
*/
import "C"

import (
	"sync/atomic"
	"syscall"
)

const callsFromC = true

var opens atomic.Int64

// open makes every second call from C.
func open(path string) {
	if opens.Add(1)%2 == 0 {
		C.open_in_c(C.CString(path))
	} else {
		_, _ = syscall.Open(path, syscall.O_RDONLY, 0)
	}
}
