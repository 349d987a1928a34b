// Sends generated requests, valid and mutated, to the test site and to Node's server, and compares
// the bodies that each parses: node differential_framing.js PORT
'use strict';
const assert = require('assert');
const http = require('http');
const net = require('net');
const {Duplex} = require('stream');

const ROUND_COUNT = 3000;

let seed = 1;
const getRandomInt = (bound) => (seed = (seed * 48271) % 0x7fffffff) % bound;
const pickRandom = (...choices) => choices[getRandomInt(choices.length)];
const repeatRandomly = (maxCount, generate) =>
    Array.from({length: getRandomInt(maxCount + 1)}, generate).join('');

// ---- Requests ----

const randomizeCase = (word) =>
    word.replace(/./g, (letter) => pickRandom(letter, letter.toUpperCase()));
const formatField = (name, value) =>
    `${randomizeCase(name)}:${pickRandom('', ' ', ' \t')}${value}${pickRandom('', ' ')}\r\n`;
const generateBody = () =>
    'x' +
    repeatRandomly(
        3, () => pickRandom('abc', '\r\n', '0\r\n\r\n', 'GET /whole HTTP/1.1\r\nHost: h\r\n\r\n'));
const formatChunkSize = (size) => `${pickRandom('', '00')}${randomizeCase(size.toString(16))}${
    pickRandom('', '', ';a', ';a=b', ';a="b;c"')}\r\n`;
const formatChunk = (data) => `${formatChunkSize(data.length)}${data}\r\n`;

function generateRequest(extra = '') {
    const data = generateBody();
    const [framing, body] = pickRandom(
        ['', ''], [formatField('content-length', pickRandom('', '0') + data.length), data], [
            formatField('transfer-encoding', randomizeCase('chunked')),
            repeatRandomly(3, () => formatChunk(generateBody())) + formatChunkSize(0) +
                pickRandom('', 'T: v\r\n') + '\r\n'
        ]);

    return `${pickRandom('GET', 'POST', 'PUT')} /whole HTTP/1.1\r\n${formatField('host', 'h')}` +
        `${pickRandom(framing + extra, extra + framing)}\r\n${body}`;
}

function generateMutatedRequest() {
    if (getRandomInt(3) === 0)
        return generateRequest(pickRandom(
            formatField('content-length', pickRandom('0', '3', '+3', '3, 3', '0x3', '')),
            formatField(
                'transfer-encoding',
                pickRandom('chunked', 'identity', 'gzip, chunked', 'chunked, gzip')),
            'Content-Length : 3\r\n', 'A: b\r\n Content-Length: 3\r\n',
            'A: b\nContent-Length: 3\r\n'));

    const text = generateRequest();
    const offset = text.indexOf('\r') + getRandomInt(text.length - text.indexOf('\r'));

    return text.slice(0, offset) +
        pickRandom('', '\r', '\n', '\r\n', ' ', '\0', '0', '1', 'f', ';', ':', ',', '"') +
        text.slice(offset + getRandomInt(3));
}

// ---- The bodies and trailers of the requests that each server accepts ----

async function parseWithLibst(input) {
    const socket = net.connect(Number(process.argv[2]), '127.0.0.1').setEncoding('latin1');
    const bodies = [];
    let rest = '';

    for await (const data of socket.end(input, 'latin1')) rest += data;
    for (let head;
         (head = /^HTTP\/1.1 200 OK\r\n.*\r\nContent-Length: (\d+)\r\n\r\n/.exec(rest));) {
        const end = head[0].length + Number(head[1]);

        bodies.push(rest.slice(head[0].length, end));
        rest = rest.slice(end);
    }
    assert.match(rest, /^$|^HTTP\/1.1 (400|405|501) /);
    return bodies;
}

async function parseWithNode(input) {
    const socket = new Duplex({read() {}, write: (data, encoding, done) => done()});
    const messages = [];

    http.createServer((message) => messages.push(message))
        .on('clientError', () => {})
        .emit('connection', socket);
    socket.push(input, 'latin1');
    await new Promise(setImmediate);
    return messages.filter((message) => message.complete)
        .map(
            (message) => (message.read() ?? '').toString('latin1') +
                message.rawTrailers.map((text, i) => (i % 2 ? '=' : '\n') + text).join(''));
}

(async () => {
    let rejectedCount = 0, stricterCount = 0;

    for (let round = 0; round < ROUND_COUNT; round++) {
        const isValid = round % 4 === 0;
        const input = (isValid ? generateRequest() : generateMutatedRequest()) + generateRequest() +
            generateRequest();
        const libstBodies = await parseWithLibst(input), nodeBodies = await parseWithNode(input);
        const commonCount = Math.min(libstBodies.length, nodeBodies.length);
        const diagnostic = JSON.stringify({input, libstBodies, nodeBodies});

        // Either parser may reject mutated input first, but both must agree on what they accept.
        assert.deepStrictEqual(
            libstBodies.slice(0, commonCount), nodeBodies.slice(0, commonCount), diagnostic);
        assert(!isValid || (libstBodies.length === 3 && nodeBodies.length === 3), diagnostic);

        // Only Node rejects the space that RFC 9112 allows inside a chunk's extension.
        assert(libstBodies.length <= nodeBodies.length || / [;=]|[;=] /.test(input), diagnostic);
        rejectedCount += libstBodies.length < 3;
        stricterCount += libstBodies.length < nodeBodies.length;
    }
    assert(rejectedCount > ROUND_COUNT / 4);
    console.log(`${ROUND_COUNT} agree: libst rejected ${rejectedCount}, and ${
        stricterCount} earlier than Node`);
})();
