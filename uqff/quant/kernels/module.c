/* The Python module of the kernels. _native.pyi gives the signatures.
 *
 * No size that comes from Python is trusted, so no call can read or write outside a buffer. */
#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <string.h>

#include "api.h"

#if defined(__x86_64__)
#include <cpuid.h>
#endif

/* The variants that this processor can run, fastest first. */
static const struct variant *variants[2];
static int variant_count;

#if defined(__x86_64__)
/* Ask the processor itself. `__builtin_cpu_supports` depends on the compiler's runtime library,
 * which may know no feature at all in a wheel that was built for another system. */
static bool has_avx2_f16c_and_fma(void) {
    unsigned eax, ebx, ecx, edx;
    const unsigned needed = bit_F16C | bit_FMA | bit_OSXSAVE;
    if (!__get_cpuid(1, &eax, &ebx, &ecx, &edx) || (ecx & needed) != needed) return false;
    /* These two bits say that the operating system saves the SSE and the AVX registers. */
    const unsigned saved_registers = 0x6;
    __asm__ volatile("xgetbv" : "=a"(eax), "=d"(edx) : "c"(0));
    if ((eax & saved_registers) != saved_registers) return false;
    return __get_cpuid_count(7, 0, &eax, &ebx, &ecx, &edx) && ebx & bit_AVX2;
}
#endif

static void find_variants(void) {
    variant_count = 0;
#if defined(__x86_64__)
    if (has_avx2_f16c_and_fma()) variants[variant_count++] = &uqff_avx2;
#endif
    variants[variant_count++] = &uqff_baseline;
}

/* Raise ValueError unless the condition holds, and return the condition. */
static bool require(bool holds, const char *message) {
    if (!holds) PyErr_SetString(PyExc_ValueError, message);
    return holds;
}

/* The functions named `to_...` are converters for the format unit "O&" of PyArg_ParseTuple. */

static int to_variant(PyObject *name, const struct variant **found) {
    for (int i = 0; i < variant_count && PyUnicode_Check(name); i++) {
        if (PyUnicode_CompareWithASCIIString(name, variants[i]->name) == 0) {
            *found = variants[i];
            return 1;
        }
    }
    return require(false, "this processor has no such variant of the kernels");
}

static int to_dtype(PyObject *number, enum dtype *dtype) {
    long code = PyLong_AsLong(number);
    if (!require(code >= 0 && code < DTYPES, "the kernels have no such dtype")) return 0;
    *dtype = (enum dtype)code;
    return 1;
}

static int to_pairs(PyObject *array, struct pairs *pairs) {
    Py_buffer view;
    if (PyObject_GetBuffer(array, &view, PyBUF_SIMPLE) < 0) return 0;
    bool fits = require((size_t)view.len <= sizeof pairs->at, "a search has too many pairs");
    pairs->count = fits ? (int)(view.len / sizeof pairs->at[0]) : 0;
    if (pairs->count) memcpy(pairs->at, view.buf, view.len);
    PyBuffer_Release(&view);
    return fits;
}

/* Each type's bits, block size, group size and bytes for one block. For AFQ and HQQ the caller
 * chooses them. */
static const struct {
    const char *name;
    int bits, n, group_size;
    size_t step[2];
} FORMATS[KERNELS] = {
    [Q4_0] = {"q4_0", 4, 32, 32, {18}},     [Q4_1] = {"q4_1", 4, 32, 32, {20}},
    [Q5_0] = {"q5_0", 5, 32, 32, {22}},     [Q5_1] = {"q5_1", 5, 32, 32, {24}},
    [Q8_0] = {"q8_0", 8, 32, 32, {34}},     [Q8_1] = {"q8_1", 8, 32, 32, {36}},
    [Q2K] = {"q2k", 2, 256, 16, {84}},      [Q3K] = {"q3k", 3, 256, 16, {110}},
    [Q4K] = {"q4k", 4, 256, 32, {144}},     [Q5K] = {"q5k", 5, 256, 32, {176}},
    [Q6K] = {"q6k", 6, 256, 16, {210}},     [Q8K] = {"q8k", 8, 256, 256, {292}},
    [IQ4_NL] = {"iq4_nl", 4, 32, 32, {18}}, [IQ4_XS] = {"iq4_xs", 4, 256, 32, {136}},
    [F8Q8] = {"f8q8", 8, 32, 32, {33}},     [MXFP4] = {"mxfp4", 4, 32, 32, {16, 1}},
    [AFQ] = {"afq", 0, 0, 0, {0}},          [HQQ] = {"hqq", 0, 0, 0, {0}},
};

static bool is_afq_bits(int bits) { return (bits >= 2 && bits <= 4) || bits == 6 || bits == 8; }

static bool is_hqq_bits(int bits) { return (bits >= 1 && bits <= 4) || bits == 8; }

static int to_format(PyObject *format, struct blocks *blocks) {
    const char *name;
    int bits, n, kernel = 0;
    enum dtype scale_dtype;
    if (!PyArg_ParseTuple(format, "siiO&", &name, &bits, &n, to_dtype, &scale_dtype)) return 0;
    while (kernel < KERNELS && strcmp(name, FORMATS[kernel].name)) kernel++;
    *blocks = (struct blocks){
        .kernel = (enum kernel)kernel, .bits = bits, .n = n, .scale_dtype = scale_dtype};
    if (kernel == AFQ || kernel == HQQ) {
        bool afq_fits = is_afq_bits(bits) && (n == 32 || n == 64 || n == 128);
        bool hqq_fits = is_hqq_bits(bits) && n >= 1 && n <= MAX_BLOCK;
        bool fits = kernel == AFQ ? afq_fits : hqq_fits;
        if (!require(fits, "the kernels have no such format")) return 0;
        blocks->step[0] = kernel == AFQ ? n * bits / 8 : hqq_lanes(bits, n) * hqq_word_nbytes(bits);
        blocks->step[1] = blocks->step[2] = size_of(scale_dtype);
        blocks->group_size = n;
        return 1;
    }
    bool known = kernel < KERNELS && bits == FORMATS[kernel].bits && n == FORMATS[kernel].n;
    if (!require(known, "the kernels have no such format")) return 0;
    memcpy(blocks->step, FORMATS[kernel].step, sizeof FORMATS[kernel].step);
    blocks->group_size = FORMATS[kernel].group_size;
    return 1;
}

static bool require_size(const Py_buffer *view, size_t count, size_t size) {
    return require((size_t)view->len == count * size, "a buffer has the wrong size for the others");
}

/* Point `blocks` at its parts, and check that they have as many blocks as `values` has. */
static bool attach_parts(struct blocks *blocks, const Py_buffer *values, enum dtype dtype,
                         const Py_buffer *parts) {
    size_t block_nbytes = blocks->n * size_of(dtype);
    blocks->count = values->len / block_nbytes;
    for (int i = 0; i < MAX_PARTS; i++) {
        if (!require_size(parts + i, blocks->count, blocks->step[i])) return false;
        blocks->part[i] = parts[i].buf;
    }
    return require_size(values, blocks->count, block_nbytes);
}

/* Release the buffers of a call, and return its result unless it has raised an error. */
static PyObject *finish(Py_buffer *views, int count, bool result) {
    for (int i = 0; i < count; i++) PyBuffer_Release(views + i);
    return PyErr_Occurred() ? NULL : PyBool_FromLong(result);
}

#define WITHOUT_GIL(...)       \
    do {                       \
        Py_BEGIN_ALLOW_THREADS \
        __VA_ARGS__;           \
        Py_END_ALLOW_THREADS   \
    } while (0)

static PyObject *convert(const struct variant *variant, Py_buffer views[2], enum dtype source,
                         enum dtype target, enum conversion conversion, float factor) {
    size_t count = views[0].len / size_of(source);
    if (require_size(views, count, size_of(source)) &&
        require_size(views + 1, count, size_of(target))) {
        WITHOUT_GIL(variant->convert(views[0].buf, source, views[1].buf, target, count, conversion,
                                     factor));
    }
    return finish(views, 2, true);
}

static PyObject *cast(PyObject *Py_UNUSED(module), PyObject *args) {
    const struct variant *variant;
    Py_buffer views[2];
    enum dtype source, target;
    if (!PyArg_ParseTuple(args, "O&y*O&w*O&", to_variant, &variant, views, to_dtype, &source,
                          views + 1, to_dtype, &target)) {
        return NULL;
    }
    return convert(variant, views, source, target, CAST, 1);
}

static PyObject *encode_fp8(PyObject *Py_UNUSED(module), PyObject *args) {
    const struct variant *variant;
    Py_buffer views[2];
    enum dtype dtype;
    float gain;
    if (!PyArg_ParseTuple(args, "O&y*O&w*f", to_variant, &variant, views, to_dtype, &dtype,
                          views + 1, &gain))
        return NULL;
    return convert(variant, views, dtype, E4M3, TO_FP8, gain);
}

static PyObject *decode_fp8(PyObject *Py_UNUSED(module), PyObject *args) {
    const struct variant *variant;
    Py_buffer views[2];
    enum dtype dtype;
    float scale;
    if (!PyArg_ParseTuple(args, "O&y*w*O&f", to_variant, &variant, views, views + 1, to_dtype,
                          &dtype, &scale))
        return NULL;
    return convert(variant, views, E4M3, dtype, SCALE, scale);
}

static PyObject *peak(PyObject *Py_UNUSED(module), PyObject *args) {
    const struct variant *variant;
    Py_buffer data;
    enum dtype dtype;
    float found;
    if (!PyArg_ParseTuple(args, "O&y*O&", to_variant, &variant, &data, to_dtype, &dtype))
        return NULL;
    size_t count = data.len / size_of(dtype);
    bool whole = require_size(&data, count, size_of(dtype));
    WITHOUT_GIL(found = variant->peak(data.buf, dtype, count));
    PyBuffer_Release(&data);
    return whole ? PyFloat_FromDouble(found) : NULL;
}

static PyObject *encode(PyObject *Py_UNUSED(module), PyObject *args) {
    const struct variant *variant;
    struct job job = {0};
    Py_buffer views[2 + MAX_PARTS] = {{0}};
    Py_buffer *data = views, *importance = views + 1, *parts = views + 2;
    if (!PyArg_ParseTuple(args, "O&O&y*O&y*O&O&O&w*|w*w*", to_variant, &variant, to_format,
                          &job.out, data, to_dtype, &job.dtype, importance, to_pairs, &job.trials,
                          to_pairs, &job.steps, to_pairs, &job.nudges, parts, parts + 1,
                          parts + 2)) {
        return NULL;
    }
    job.data = data->buf;
    job.importance = importance->buf;
    job.period = importance->len / (4 * job.out.n);
    bool done = false;
    if (attach_parts(&job.out, data, job.dtype, parts) &&
        require_size(importance, job.period, 4 * job.out.n)) {
        WITHOUT_GIL(done = variant->encode(&job));
    }
    return finish(views, 2 + MAX_PARTS, done);
}

static PyObject *decode(PyObject *Py_UNUSED(module), PyObject *args) {
    const struct variant *variant;
    struct blocks blocks;
    enum dtype dtype;
    Py_buffer views[1 + MAX_PARTS] = {{0}}, *out = views, *parts = views + 1;
    if (!PyArg_ParseTuple(args, "O&O&w*O&y*|y*y*", to_variant, &variant, to_format, &blocks, out,
                          to_dtype, &dtype, parts, parts + 1, parts + 2)) {
        return NULL;
    }
    if (require(blocks.kernel != HQQ, "HQQ is decoded row by row") &&
        attach_parts(&blocks, out, dtype, parts)) {
        WITHOUT_GIL(variant->decode(&blocks, out->buf, dtype));
    }
    return finish(views, 1 + MAX_PARTS, true);
}

static PyObject *decode_hqq(PyObject *Py_UNUSED(module), PyObject *args) {
    const struct variant *variant;
    struct hqq_row row;
    enum dtype dtype;
    Py_buffer views[4], *out = views, *words = views + 1, *scales = views + 2, *zeros = views + 3;
    if (!PyArg_ParseTuple(args, "O&iiw*O&y*y*y*", to_variant, &variant, &row.bits, &row.shift, out,
                          to_dtype, &dtype, words, scales, zeros)) {
        return NULL;
    }
    row.count = out->len / size_of(dtype);
    row.words = words->buf;
    row.scales = scales->buf;
    row.zeros = zeros->buf;
    bool known = is_hqq_bits(row.bits) && row.shift >= 0 && row.shift < 32;
    if (require(known, "the kernels have no such format") &&
        require_size(out, row.count, size_of(dtype)) &&
        require_size(words, row.count, hqq_word_nbytes(row.bits)) &&
        require_size(scales, row.count, 4) && require_size(zeros, row.count, 4)) {
        WITHOUT_GIL(variant->decode_hqq(&row, out->buf, dtype));
    }
    return finish(views, 4, true);
}

static PyObject *add_low_rank(PyObject *Py_UNUSED(module), PyObject *args) {
    const struct variant *variant;
    struct low_rank job;
    Py_ssize_t rank;
    Py_buffer views[4], *data = views, *left = views + 1, *strips = views + 2, *out = views + 3;
    if (!PyArg_ParseTuple(args, "O&y*O&y*y*nw*", to_variant, &variant, data, to_dtype, &job.dtype,
                          left, strips, &rank, out)) {
        return NULL;
    }
    if (!require(rank > 0 && rank <= left->len / 4, "the left factor has no row of that rank")) {
        return finish(views, 4, false);
    }
    job.rank = rank;
    job.height = left->len / 4 / job.rank;
    job.width = out->len / 4 / job.height;
    job.data = data->buf;
    job.left = left->buf;
    job.strips = strips->buf;
    job.out = out->buf;
    size_t count = job.height * job.width, strip_count = (job.width + STRIP - 1) / STRIP;
    /* The rank is checked by division first, so that the product after it cannot overflow. */
    if (require_size(left, job.height, 4 * job.rank) && require_size(out, count, 4) &&
        require_size(data, count, size_of(job.dtype)) &&
        require((size_t)strips->len / (4 * STRIP) / job.rank == strip_count,
                "the right factor has the wrong size") &&
        require_size(strips, strip_count * job.rank, 4 * STRIP)) {
        WITHOUT_GIL(variant->add_low_rank(&job));
    }
    return finish(views, 4, true);
}

#define METHOD(name) {#name, name, METH_VARARGS, NULL}

static PyMethodDef methods[] = {
    METHOD(cast),       METHOD(peak),       METHOD(encode),     METHOD(decode),
    METHOD(encode_fp8), METHOD(decode_fp8), METHOD(decode_hqq), METHOD(add_low_rank),
    {NULL, NULL, 0, NULL},
};

static struct PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "_native", .m_size = -1,
                                        .m_methods = methods};

PyMODINIT_FUNC PyInit__native(void) {
    find_variants();
    PyObject *module = PyModule_Create(&definition);
    if (!module) return NULL;
    PyObject *names = variant_count == 2
                          ? Py_BuildValue("(ss)", variants[0]->name, variants[1]->name)
                          : Py_BuildValue("(s)", variants[0]->name);
    if (PyModule_AddObjectRef(module, "variants", names) < 0) Py_CLEAR(module);
    Py_XDECREF(names);
    return module;
}
