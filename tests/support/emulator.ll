; The native half of emulator.py: a scheduler of fibers, and the @gpu functions that kernels call.
; emulator.py fills in the structures, and adds @switch, @float_mode and @set_float_mode.

; A thread can run when the lowest bit at `watched` differs from `parity`.
; 0 stack pointer, 1 watched, 2 parity, 3 line where it waits, 4 index, 5 warp, 6 block, 7 stack's limit
%Thread = type { ptr, ptr, i32, i32, i64, ptr, ptr, ptr }

; A warp, a block or a cluster. Its members are threads, warps or blocks, in the order they run.
; Its parity flips whenever all of its threads have met, at a shuffle or a barrier.
; 0 parity, 1 threads arrived, 2 threads, 3 line where they meet, 4 first member, 5 members,
; for a block 6 index, 7 threads ended and 8 shared memory, and for a warp 9 shuffled values by parity
%Group = type { i32, i32, i32, i32, ptr, i64, i32, i32, ptr, [2 x [32 x i32]] }

; One cluster's run.
; 0 failure, 1 its line, 2 its thread, 3 its detail, 4 entry, 5 arguments, 6 cluster,
; 7 blocks by rank, 8 arena, 9 arena's bytes, 10 a %Buffer for each 4096 of those, 11 shared bytes
%Launch = type { i32, i32, ptr, i64, ptr, ptr, ptr, ptr, i64, i64, ptr, i64 }

; 0 start, 1 end for loads, 2 end for stores, 3 the block that owns it, or null for global memory
%Buffer = type { i64, i64, i64, ptr }

; An inbox is two i32. The second counts the bytes to come. The first is 0x1B0C5000, which marks it
; as open, plus 2 once this phase's bytes are expected, plus the phase's parity.

@launch = internal global ptr null
@current = internal global ptr null
@scheduler = internal global ptr null
@zero = internal constant i32 0

; Returns when no thread of the cluster can run.
define void @run_cluster(ptr %launch, i64 %flush_mask, i64 %flush) {
  store ptr %launch, ptr @launch
  %usual = call i64 @float_mode()
  %others = xor i64 %flush_mask, -1
  %cleared = and i64 %usual, %others
  %mode = or i64 %cleared, %flush
  call void @set_float_mode(i64 %mode)
  %cluster.at = getelementptr %Launch, ptr %launch, i32 0, i32 6
  %cluster = load ptr, ptr %cluster.at
  call i1 @run_group(ptr %cluster, i32 2)
  call void @set_float_mode(i64 %usual)
  ret void
}

; Runs the members in turn until none can run, and returns whether any did. The threads that have
; met are released only between two rounds, so that the first member always goes first.
define internal i1 @run_group(ptr %group, i32 %depth) {
entry:
  %arrived.at = getelementptr %Group, ptr %group, i32 0, i32 1
  %threads.at = getelementptr %Group, ptr %group, i32 0, i32 2
  %first.at = getelementptr %Group, ptr %group, i32 0, i32 4
  %members.at = getelementptr %Group, ptr %group, i32 0, i32 5
  %threads = load i32, ptr %threads.at
  %first = load ptr, ptr %first.at
  %members = load i64, ptr %members.at
  %is_warp = icmp eq i32 %depth, 0
  %below = sub i32 %depth, 1
  br label %round
round:
  %ever = phi i1 [ false, %entry ], [ true, %release ]
  br label %member
member:
  %i = phi i64 [ 0, %round ], [ %following, %next ]
  %before = phi i1 [ false, %round ], [ %any, %next ]
  br i1 %is_warp, label %lane, label %inner
lane:
  %thread = getelementptr %Thread, ptr %first, i64 %i
  %lane.ran = call i1 @run_thread(ptr %thread)
  br label %next
inner:
  %part = getelementptr %Group, ptr %first, i64 %i
  %part.ran = call i1 @run_group(ptr %part, i32 %below)
  br label %next
next:
  %ran = phi i1 [ %lane.ran, %lane ], [ %part.ran, %inner ]
  %any = or i1 %before, %ran
  %following = add i64 %i, 1
  %more = icmp ult i64 %following, %members
  br i1 %more, label %member, label %finished
finished:
  br i1 %any, label %release, label %stuck
release:
  %arrived = load i32, ptr %arrived.at
  %met = icmp eq i32 %arrived, %threads
  %flip = zext i1 %met to i32
  %parity = load i32, ptr %group
  %flipped = xor i32 %parity, %flip
  store i32 %flipped, ptr %group
  %left = select i1 %met, i32 0, i32 %arrived
  store i32 %left, ptr %arrived.at
  br label %round
stuck:
  ret i1 %ever
}

define internal i1 @run_thread(ptr %thread) alwaysinline {
  %watched.at = getelementptr %Thread, ptr %thread, i32 0, i32 1
  %parity.at = getelementptr %Thread, ptr %thread, i32 0, i32 2
  %watched = load ptr, ptr %watched.at
  %parity = load i32, ptr %parity.at
  %word = load i32, ptr %watched
  %bit = and i32 %word, 1
  %ready = icmp ne i32 %bit, %parity
  %launch = load ptr, ptr @launch
  %failure = load i32, ptr %launch
  %sound = icmp eq i32 %failure, 0
  %runs = and i1 %ready, %sound
  br i1 %runs, label %resume, label %done
resume:
  store ptr %thread, ptr @current
  %stack = load ptr, ptr %thread
  call void @switch(ptr @scheduler, ptr %stack)
  br label %done
done:
  ret i1 %runs
}

; Where every fiber starts. A thread that has ended waits for ever, at line 0.
define void @fiber() {
  %launch = load ptr, ptr @launch
  %entry.at = getelementptr %Launch, ptr %launch, i32 0, i32 4
  %arguments.at = getelementptr %Launch, ptr %launch, i32 0, i32 5
  %entry = load ptr, ptr %entry.at
  %arguments = load ptr, ptr %arguments.at
  call void %entry(ptr %arguments)
  %block = call ptr @own_block()
  %ended.at = getelementptr %Group, ptr %block, i32 0, i32 7
  %ended = load i32, ptr %ended.at
  %more = add i32 %ended, 1
  store i32 %more, ptr %ended.at
  call void @suspend(ptr @zero, i32 0, i32 0)
  unreachable
}

define internal void @suspend(ptr %watched, i32 %parity, i32 %line) alwaysinline {
  %thread = load ptr, ptr @current
  %watched.at = getelementptr %Thread, ptr %thread, i32 0, i32 1
  %parity.at = getelementptr %Thread, ptr %thread, i32 0, i32 2
  %line.at = getelementptr %Thread, ptr %thread, i32 0, i32 3
  store ptr %watched, ptr %watched.at
  store i32 %parity, ptr %parity.at
  store i32 %line, ptr %line.at
  %scheduler = load ptr, ptr @scheduler
  call void @switch(ptr %thread, ptr %scheduler)
  ret void
}

; Ends the run unless the condition holds. `failure` is a key of FAILURES in emulator.py.
define internal void @require(i1 %holds, i32 %failure, i32 %line, i64 %detail) alwaysinline {
  br i1 %holds, label %done, label %failed
failed:
  call void @fail(i32 %failure, i32 %line, i64 %detail)
  unreachable
done:
  ret void
}

define internal void @fail(i32 %failure, i32 %line, i64 %detail) cold noinline {
  %launch = load ptr, ptr @launch
  %thread = load ptr, ptr @current
  %line.at = getelementptr %Launch, ptr %launch, i32 0, i32 1
  %thread.at = getelementptr %Launch, ptr %launch, i32 0, i32 2
  %detail.at = getelementptr %Launch, ptr %launch, i32 0, i32 3
  store i32 %failure, ptr %launch
  store i32 %line, ptr %line.at
  store ptr %thread, ptr %thread.at
  store i64 %detail, ptr %detail.at
  call void @suspend(ptr @zero, i32 0, i32 %line)
  unreachable
}

; Waits for the rest of the group, which must come to the same line.
define internal void @meet(ptr %group, i32 %line) alwaysinline {
  %arrived.at = getelementptr %Group, ptr %group, i32 0, i32 1
  %line.at = getelementptr %Group, ptr %group, i32 0, i32 3
  %arrived = load i32, ptr %arrived.at
  %theirs = load i32, ptr %line.at
  %is_first = icmp eq i32 %arrived, 0
  %same = icmp eq i32 %theirs, %line
  %agrees = or i1 %is_first, %same
  %detail = zext i32 %theirs to i64
  call void @require(i1 %agrees, i32 1, i32 %line, i64 %detail)
  %more = add i32 %arrived, 1
  store i32 %more, ptr %arrived.at
  store i32 %line, ptr %line.at
  %parity = load i32, ptr %group
  call void @suspend(ptr %group, i32 %parity, i32 %line)
  ret void
}

define internal ptr @own_block() alwaysinline {
  %thread = load ptr, ptr @current
  %block.at = getelementptr %Thread, ptr %thread, i32 0, i32 6
  %block = load ptr, ptr %block.at
  ret ptr %block
}

define internal ptr @own_cluster() alwaysinline {
  %launch = load ptr, ptr @launch
  %cluster.at = getelementptr %Launch, ptr %launch, i32 0, i32 6
  %cluster = load ptr, ptr %cluster.at
  ret ptr %cluster
}

; Comes before each load and store. `kind` is the field of %Buffer with the end: 1 or 2.
; Addresses outside the arena are those of the stack and of constants.
define void @check_access(i32 %line, ptr %place, i64 %bytes, i64 %alignment, i64 %kind) {
  %address = ptrtoint ptr %place to i64
  %low = sub i64 %alignment, 1
  %excess = and i64 %address, %low
  %aligned = icmp eq i64 %excess, 0
  call void @require(i1 %aligned, i32 2, i32 %line, i64 %address)
  %launch = load ptr, ptr @launch
  %arena.at = getelementptr %Launch, ptr %launch, i32 0, i32 8
  %size.at = getelementptr %Launch, ptr %launch, i32 0, i32 9
  %arena = load i64, ptr %arena.at
  %size = load i64, ptr %size.at
  %offset = sub i64 %address, %arena
  %in_arena = icmp ult i64 %offset, %size
  br i1 %in_arena, label %bounds, label %done
bounds:
  %buffers.at = getelementptr %Launch, ptr %launch, i32 0, i32 10
  %buffers = load ptr, ptr %buffers.at
  %page = lshr i64 %offset, 12
  %buffer = getelementptr %Buffer, ptr %buffers, i64 %page
  %end.at = getelementptr i64, ptr %buffer, i64 %kind
  %owner.at = getelementptr %Buffer, ptr %buffer, i32 0, i32 3
  %start = load i64, ptr %buffer
  %end = load i64, ptr %end.at
  %owner = load ptr, ptr %owner.at
  %block = call ptr @own_block()
  %last = add i64 %address, %bytes
  %after_start = icmp uge i64 %address, %start
  %before_end = icmp ule i64 %last, %end
  %is_global = icmp eq ptr %owner, null
  %is_own = icmp eq ptr %owner, %block
  %visible = or i1 %is_global, %is_own
  %inside = and i1 %after_start, %before_end
  %allowed = and i1 %inside, %visible
  call void @require(i1 %allowed, i32 3, i32 %line, i64 %address)
  br label %done
done:
  ret void
}

; emulator.py adds the line of the call as the first argument of every @gpu function.

; Nearly every kernel starts with this call, so it also checks that the kernel's frame fits.
define i32 @gpu.thread(i32 %line) {
  %here = alloca i8
  %thread = load ptr, ptr @current
  %limit.at = getelementptr %Thread, ptr %thread, i32 0, i32 7
  %limit = load ptr, ptr %limit.at
  %fits = icmp ugt ptr %here, %limit
  call void @require(i1 %fits, i32 4, i32 %line, i64 0)
  %index.at = getelementptr %Thread, ptr %thread, i32 0, i32 4
  %index = load i32, ptr %index.at
  ret i32 %index
}

define i32 @gpu.block(i32 %line) {
  %block = call ptr @own_block()
  %index.at = getelementptr %Group, ptr %block, i32 0, i32 6
  %index = load i32, ptr %index.at
  ret i32 %index
}

define ptr @gpu.shared(i32 %line) alwaysinline {
  %block = call ptr @own_block()
  %shared.at = getelementptr %Group, ptr %block, i32 0, i32 8
  %shared = load ptr, ptr %shared.at
  ret ptr %shared
}

define void @gpu.barrier(i32 %line) {
  %block = call ptr @own_block()
  call void @meet(ptr %block, i32 %line)
  ret void
}

define void @gpu.cluster_barrier(i32 %line) {
  %cluster = call ptr @own_cluster()
  call void @meet(ptr %cluster, i32 %line)
  ret void
}

; A lane may reach the next shuffle before its partner has read this one, hence two sets of values.
define i32 @gpu.shuffle(i32 %line, i32 %value, i32 %mask) {
  %thread = load ptr, ptr @current
  %index.at = getelementptr %Thread, ptr %thread, i32 0, i32 4
  %warp.at = getelementptr %Thread, ptr %thread, i32 0, i32 5
  %index = load i32, ptr %index.at
  %warp = load ptr, ptr %warp.at
  %parity = load i32, ptr %warp
  %lane = and i32 %index, 31
  %flipped = xor i32 %lane, %mask
  %partner = and i32 %flipped, 31
  %mine = getelementptr %Group, ptr %warp, i32 0, i32 9, i32 %parity, i32 %lane
  %theirs = getelementptr %Group, ptr %warp, i32 0, i32 9, i32 %parity, i32 %partner
  store i32 %value, ptr %mine
  call void @meet(ptr %warp, i32 %line)
  %result = load i32, ptr %theirs
  ret i32 %result
}

define i32 @gpu.dot4(i32 %line, i32 %a, i32 %b, i32 %sum) {
  %a.bytes = bitcast i32 %a to <4 x i8>
  %b.bytes = bitcast i32 %b to <4 x i8>
  %a.wide = sext <4 x i8> %a.bytes to <4 x i32>
  %b.wide = sext <4 x i8> %b.bytes to <4 x i32>
  %products = mul <4 x i32> %a.wide, %b.wide
  %dot = call i32 @llvm.vector.reduce.add.v4i32(<4 x i32> %products)
  %result = add i32 %sum, %dot
  ret i32 %result
}

define float @gpu.quotient(i32 %line, float %a, float %b) {
  %result = fdiv float %a, %b
  ret float %result
}

; The offset of a word or an inbox, which must be in the block's own shared memory.
define internal i64 @shared_offset(i32 %line, ptr %place, i64 %bytes) {
  call void @check_access(i32 %line, ptr %place, i64 %bytes, i64 %bytes, i64 2)
  %shared = call ptr @gpu.shared(i32 %line)
  %start = ptrtoint ptr %shared to i64
  %address = ptrtoint ptr %place to i64
  %offset = sub i64 %address, %start
  %launch = load ptr, ptr @launch
  %size.at = getelementptr %Launch, ptr %launch, i32 0, i32 11
  %size = load i64, ptr %size.at
  %inside = icmp ult i64 %offset, %size
  call void @require(i1 %inside, i32 5, i32 %line, i64 %address)
  ret i64 %offset
}

define internal i32 @inbox_state(i32 %line, ptr %inbox) {
  %state = load i32, ptr %inbox
  %mark = and i32 %state, -4
  %is_open = icmp eq i32 %mark, u0x1B0C5000
  %address = ptrtoint ptr %inbox to i64
  call void @require(i1 %is_open, i32 6, i32 %line, i64 %address)
  ret i32 %state
}

; Stores the state and adds to the bytes to come. If that completes the phase, starts the next.
define internal void @update_inbox(ptr %inbox, i32 %state, i32 %change) {
  %bytes.at = getelementptr i32, ptr %inbox, i64 1
  %before = load i32, ptr %bytes.at
  %bytes = add i32 %before, %change
  store i32 %bytes, ptr %bytes.at
  %flag = and i32 %state, 2
  %expected = icmp ne i32 %flag, 0
  %all_here = icmp eq i32 %bytes, 0
  %complete = and i1 %expected, %all_here
  %next = xor i32 %state, 3
  %new = select i1 %complete, i32 %next, i32 %state
  store i32 %new, ptr %inbox
  ret void
}

define void @gpu.open(i32 %line, ptr %inbox) {
  call i64 @shared_offset(i32 %line, ptr %inbox, i64 8)
  store <2 x i32> <i32 u0x1B0C5000, i32 0>, ptr %inbox
  ret void
}

define void @gpu.expect(i32 %line, ptr %inbox, i32 %bytes) {
  call i64 @shared_offset(i32 %line, ptr %inbox, i64 8)
  %state = call i32 @inbox_state(i32 %line, ptr %inbox)
  %expecting = or i32 %state, 2
  %is_first = icmp ne i32 %state, %expecting
  %address = ptrtoint ptr %inbox to i64
  call void @require(i1 %is_first, i32 7, i32 %line, i64 %address)
  call void @update_inbox(ptr %inbox, i32 %expecting, i32 %bytes)
  ret void
}

define void @gpu.wait(i32 %line, ptr %inbox, i32 %parity) {
  call i64 @shared_offset(i32 %line, ptr %inbox, i64 8)
  call i32 @inbox_state(i32 %line, ptr %inbox)
  %is_bit = icmp ult i32 %parity, 2
  %detail = sext i32 %parity to i64
  call void @require(i1 %is_bit, i32 8, i32 %line, i64 %detail)
  call void @suspend(ptr %inbox, i32 %parity, i32 %line)
  ret void
}

define void @gpu.send(i32 %line, ptr %place, i32 %value, ptr %inbox, i32 %rank) {
  %place.offset = call i64 @shared_offset(i32 %line, ptr %place, i64 4)
  %inbox.offset = call i64 @shared_offset(i32 %line, ptr %inbox, i64 8)
  %cluster = call ptr @own_cluster()
  %members.at = getelementptr %Group, ptr %cluster, i32 0, i32 5
  %members = load i64, ptr %members.at
  %wide = sext i32 %rank to i64
  %exists = icmp ult i64 %wide, %members
  call void @require(i1 %exists, i32 9, i32 %line, i64 %wide)
  %launch = load ptr, ptr @launch
  %ranks.at = getelementptr %Launch, ptr %launch, i32 0, i32 7
  %ranks = load ptr, ptr %ranks.at
  %block.at = getelementptr ptr, ptr %ranks, i64 %wide
  %block = load ptr, ptr %block.at
  %threads.at = getelementptr %Group, ptr %block, i32 0, i32 2
  %ended.at = getelementptr %Group, ptr %block, i32 0, i32 7
  %shared.at = getelementptr %Group, ptr %block, i32 0, i32 8
  %threads = load i32, ptr %threads.at
  %ended = load i32, ptr %ended.at
  %alive = icmp ult i32 %ended, %threads
  call void @require(i1 %alive, i32 10, i32 %line, i64 %wide)
  %shared = load ptr, ptr %shared.at
  %their_place = getelementptr i8, ptr %shared, i64 %place.offset
  %their_inbox = getelementptr i8, ptr %shared, i64 %inbox.offset
  %state = call i32 @inbox_state(i32 %line, ptr %their_inbox)
  store i32 %value, ptr %their_place
  call void @update_inbox(ptr %their_inbox, i32 %state, i32 -4)
  ret void
}

; LLVM calls this for `fptrunc` to bfloat on a CPU with no such instruction, and few C libraries have it.
define bfloat @__truncsfbf2(float %x) {
  %bits = bitcast float %x to i32
  %high = lshr i32 %bits, 16
  %odd = and i32 %high, 1
  %half = add i32 %odd, u0x7FFF
  %sum = add i32 %bits, %half
  %rounded = lshr i32 %sum, 16
  %narrow = trunc i32 %rounded to i16
  %is_nan = fcmp uno float %x, %x
  %chosen = select i1 %is_nan, i16 u0x7FFF, i16 %narrow
  %result = bitcast i16 %chosen to bfloat
  ret bfloat %result
}
